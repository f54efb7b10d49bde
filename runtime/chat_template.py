"""Renders a model's chat template as transformers does, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moeforge.runtime.errors import RequestError


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        functions = {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        try:
            self._template = environment.from_string(source, {**special_tokens, **functions})
        except TemplateSyntaxError as error:
            raise RequestError(
                f"The model's chat template is invalid at line {error.lineno}: {error.message}"
            ) from error

    def render(self, messages: Sequence[Mapping[str, str]], next_turn: bool = True) -> str:
        """The conversation and, with `next_turn`, the opening of the assistant's."""
        try:
            return self._template.render(messages=messages, tools=None, documents=None, add_generation_prompt=next_turn)
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(f"The model's chat template refused these messages: {error}") from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
