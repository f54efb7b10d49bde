"""The JSON that a client may send. Whatever is not here is refused by name."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from moeforge.serving.errors import ApiError

MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20

Item = TypeVar("Item")
Some = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=0)]
Stop = Annotated[str, Field(max_length=1000)]
TokenKey = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


class Part(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    # Parameters that are not implemented, with the values that ask for nothing. Clients send these as defaults.
    IDLE: ClassVar[dict[str, list[Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_the_unknown(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields, known = {name: value for name, value in given.items() if value is not None}, cls.model_fields
        for name, value in fields.items():
            if name not in known and value not in cls.IDLE.get(name, ()):
                message = f'This server does not implement "{name[:100]}". Leave it out.'
                raise ApiError(400, message, code="unsupported_parameter", param=name[:100])
        return fields


class StreamOptions(Part):
    IDLE = {"include_obfuscation": [False]}

    include_usage: bool = False


class Body(Part):
    """What completions and chats have in common."""

    IDLE = {"repetition_penalty": [1], "min_p": [0]}

    model: str | None = None
    max_tokens: TokenCount | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=32, fail_fast=True)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[TokenKey, Annotated[float, Field(ge=-100, le=100)]] = Field({}, fail_fast=True)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Requests that have the same value of either share any prefix.
    user: str = ""
    prompt_cache_key: str = ""
    safety_identifier: str = ""  # a label, which asks nothing of the answer
    # Beyond OpenAI's interface.
    top_k: int = Field(0, ge=-1)  # 0 and -1 keep every token
    ignore_eos: bool = False
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_stop_is_a_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            given = pydantic_core.from_json(content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(given, dict):
            raise ApiError(400, "The body must be a JSON object.")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"]))[:100]
            reason = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param}: {reason}.", code="invalid_value", param=param) from None

    @property
    def choices(self) -> int:
        return self.n


class CompletionBody(Body):
    IDLE = Body.IDLE | {"best_of": [1], "suffix": [""]}

    prompt: Some[str | list[int]]
    echo: bool = False
    logprobs: TopCount | None = None

    @field_validator("prompt", mode="plain")
    @classmethod
    def _one_prompt_is_a_list(cls, given: Any) -> Any:
        def is_prompt(value: Any) -> bool:
            return isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value))

        prompts = [given] if is_prompt(given) else given
        if not isinstance(prompts, list) or not all(map(is_prompt, prompts)):
            raise ValueError("Input should be a string, a list of token ids, or a list of either")
        return prompts

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)


class TextPart(Part):
    type: Literal["text"]
    text: str


class Message(Part):
    IDLE = {"tool_calls": [[]], "annotations": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: Some[TextPart]
    name: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _a_string_is_one_part(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        """Open models' templates know OpenAI's "developer" by its older name."""
        role = "system" if self.role == "developer" else self.role
        named = {"name": self.name} if self.name else {}
        return {"role": role, "content": "\n".join(part.text for part in self.content), **named}


class ChatBody(Body):
    IDLE = Body.IDLE | {
        "tools": [[]],
        "functions": [[]],
        "tool_choice": ["none", "auto"],
        "function_call": ["none", "auto"],
        "parallel_tool_calls": [False, True],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "reasoning_effort": ["none"],
        "service_tier": ["auto", "default"],
        "store": [False],
        "metadata": [{}],
    }

    messages: Some[Message]
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
