"""Mistral's chat formats as a Jinja template, for conversations in plain text."""

# Later versions open with a block of model settings, which this template cannot write.
LAST_VERSION = 13

TEMPLATE = r"""
{%- if tools or messages | selectattr("tool_calls") | list %}
    {{- raise_exception("This chat template does not support tools.") }}
{%- endif %}
{%- if messages | map(attribute="content") | reject("string") | list %}
    {{- raise_exception("The content of each message must be a string.") }}
{%- endif %}
{%- if messages | rejectattr("role", "in", ["system", "user", "assistant"]) | list %}
    {{- raise_exception("The role of each message must be system, user or assistant.") }}
{%- endif %}
{#- Before version 7, all system messages become the opening of one user turn, and a chat begins with the user. #}
{%- set system = messages | selectattr("role", "eq", "system") | map(attribute="content") | select | join("\n\n") %}
{%- set opener = messages | map(attribute="role") | reject("eq", "system") | first %}
{%- set chat = [{"role": "user", "content": ""}] + messages if version < 7 and opener != "user" else messages %}
{%- set state = namespace(start=0, previous=none, carrier=none) %}
{%- for message in chat %}
    {%- if message.role == "user" and version < 7 and (version > 1 or state.carrier is none) %}
        {%- set state.carrier = loop.index0 %}
    {%- endif %}
{%- endfor %}
{{- bos_token }}
{%- for message in chat %}
    {%- if message.role == "system" %}
        {{- "[SYSTEM_PROMPT]" + message.content + "[/SYSTEM_PROMPT]" if version >= 7 else "" }}
        {%- set state.start = loop.index %}
    {%- elif loop.last or loop.nextitem.role != message.role %}
        {#- Messages of one role in a row are one turn. #}
        {%- set text = chat[state.start:loop.index] | map(attribute="content") | select | join("\n\n") %}
        {%- set space = " " if version == 1 and state.previous == "user" else "" %}
        {%- if message.role == "user" %}
            {%- set carries = version < 7 and system and state.start <= state.carrier < loop.index %}
            {%- set text = system + "\n\n" + text if carries else text %}
            {{- space + "[INST] " + text + " [/INST]" if version == 1 else "[INST]" + text + "[/INST]" }}
        {%- else %}
            {{- space + (text if version == 1 else text.rstrip(" ")) + eos_token }}
        {%- endif %}
        {%- set state.start = loop.index %}
        {%- set state.previous = message.role %}
    {%- endif %}
{%- endfor %}
"""


def chat_template(version: int) -> str | None:
    return f"{{%- set version = {version} %}}{TEMPLATE}" if version <= LAST_VERSION else None
