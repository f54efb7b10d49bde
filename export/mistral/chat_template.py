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
{%- set has_system = messages[0].role == "system" %}
{%- set system = messages[0].content if has_system else "" %}
{{- bos_token }}
{%- if has_system and version >= 7 %}
    {{- "[SYSTEM_PROMPT]" + system + "[/SYSTEM_PROMPT]" }}
{%- endif %}
{%- for message in messages[1 if has_system else 0:] %}
    {%- if message.role != loop.cycle("user", "assistant") %}
        {{- raise_exception("After an optional system message, user and assistant must take turns.") }}
    {%- elif message.role == "user" %}
        {%- set carries_system = loop.first if version == 1 else version < 7 and loop.revindex <= 2 %}
        {%- set text = (system + "\n\n" if system and carries_system else "") + message.content %}
        {{- "[INST] " + text + " [/INST]" if version == 1 else "[INST]" + text + "[/INST]" }}
    {%- else %}
        {{- (" " + message.content if version == 1 else message.content.rstrip(" ")) + eos_token }}
    {%- endif %}
{%- endfor %}
"""


def chat_template(version: int) -> str | None:
    return f"{{%- set version = {version} %}}{TEMPLATE}" if version <= LAST_VERSION else None
