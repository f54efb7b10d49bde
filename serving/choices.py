"""Turns a body into checked requests for the engine. This tokenises, so it runs off the event loop."""

from collections.abc import Sequence
from dataclasses import dataclass

from moeforge.runtime.engine import Engine, Prompt, Settings
from moeforge.runtime.errors import ContextError, RequestError
from moeforge.runtime.generation import Generation
from moeforge.runtime.senders import TRUSTING, Sender, common_length
from moeforge.runtime.text_stream import TextStream
from moeforge.serving.bodies import Body, ChatBody, CompletionBody
from moeforge.serving.options import Options

COMPLETION_TOKENS = 16  # OpenAI's default; a chat's is the rest of the context
MAX_LOGPROBS = 1_000_000  # in one answer, whose JSON is held in memory


@dataclass(frozen=True)
class Echo:
    text: str
    offsets: list[int]  # of each of the prompt's tokens in it


@dataclass
class Choice:
    index: int
    generation: Generation
    echo: Echo | None
    sent: int = 0  # of the new tokens
    begun: bool = False
    ended: bool = False


class Planner:
    def __init__(self, engine: Engine, options: Options) -> None:
        self._engine = engine
        self._options = options

    def completion(self, body: CompletionBody) -> list[Choice]:
        prompts = [self._engine.tokens(prompt) for prompt in body.prompt]
        echoes = [self._echo(prompt) if body.echo else None for prompt in body.prompt]
        return self._choices(
            body, prompts, echoes, body.max_tokens, COMPLETION_TOKENS, body.logprobs, self._sender(body)
        )

    def chat(self, body: ChatBody) -> list[Choice]:
        if body.top_logprobs and not body.logprobs:
            raise RequestError('top_logprobs needs "logprobs": true.')
        limits = {body.max_tokens, body.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise RequestError("max_tokens and max_completion_tokens differ. Give one of them.")
        messages = [message.for_template() for message in body.messages]
        prompt = self._engine.chat_prompt(messages)
        self._engine.tokens(prompt)  # checks it
        assert self._engine.tokenizer is not None
        # A template may open the next turn otherwise than it writes a past one, so the next request can depart there.
        sender = self._sender(body, common_length(prompt, self._engine.tokenizer.encode_chat(messages, False)))
        logprobs = body.top_logprobs if body.logprobs else None
        return self._choices(body, [prompt], [None], next(iter(limits), None), self._engine.context, logprobs, sender)

    def _sender(self, body: Body, messages_length: int | None = None) -> Sender:
        if self._options.share_prefixes:
            return TRUSTING
        labels = {"user": body.user, "prompt_cache_key": body.prompt_cache_key}
        own = object()  # the prompts of one request trust each other
        return Sender(frozenset({own, *(label for label in labels.items() if label[1])}), messages_length)

    def _choices(
        self,
        body: Body,
        prompts: Sequence[list[int]],
        echoes: Sequence[Echo | None],
        max_tokens: int | None,
        default_tokens: int,
        logprobs: int | None,
        sender: Sender,
    ) -> list[Choice]:
        limits = [self._limit(prompt, max_tokens, default_tokens) for prompt in prompts]
        positions = body.n * (sum(limits) + sum(len(echo.offsets) for echo in echoes if echo))
        if logprobs is not None and (count := positions * (1 + logprobs)) > MAX_LOGPROBS:
            raise RequestError(
                f"This asks for up to {count} log-probabilities, and an answer holds {MAX_LOGPROBS}. "
                "Lower max_tokens, or send fewer prompts at once."
            )
        settings = Settings(
            temperature=body.temperature if body.top_p else 0,
            top_p=body.top_p or 1,
            top_k=body.top_k if body.top_k > 0 else None,
            stop=body.stop,
            ignore_eos=body.ignore_eos,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
            reuse_prefix=self._options.reuse_prefix,
        )
        choices: list[Choice] = []
        for prompt, echo, limit in zip(prompts, echoes, limits, strict=True):
            for draw in range(body.n):
                # A seed may be negative. The first draw has the seed itself, and no other seed has the later ones.
                seed = None if body.seed is None else body.seed % 2**64 + draw * 2**64
                own = settings | Settings(max_new_tokens=limit, seed=seed)
                scored = echo is not None and logprobs is not None
                generation = self._engine.prepare(prompt, logprobs=logprobs, score_prompt=scored, sender=sender, **own)
                choices.append(Choice(len(choices), generation, echo))
        return choices

    def _limit(self, prompt: list[int], asked: int | None, default: int) -> int:
        room = self._engine.context - len(prompt)
        limit = max(1, min(default, room)) if asked is None else asked
        if limit > room:
            raise ContextError(
                f"The prompt has {len(prompt)} tokens and the completion up to {limit}, but the model's context holds "
                f"{self._engine.context}. Shorten the prompt, or lower max_tokens."
            )
        return limit

    def _echo(self, prompt: Prompt) -> Echo:
        tokenizer = self._engine.tokenizer
        if tokenizer is None:
            return Echo("", [0] * len(prompt))
        if isinstance(prompt, str):
            return Echo(prompt, tokenizer.offsets(prompt))
        text, offsets = TextStream(tokenizer.decode, (), ()), []
        for token in prompt:
            offsets.append(text.length)
            text.push(token)
        return Echo(tokenizer.decode(prompt), offsets)
