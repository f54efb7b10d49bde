"""The Python interface to a bundle."""

import operator
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self, TypedDict, Unpack

from moeforge.runtime.backend import Backend, Floats
from moeforge.runtime.backends import load_backend
from moeforge.runtime.bundle import Bundle, open_bundle
from moeforge.runtime.errors import BundleError, ContextError, RequestError
from moeforge.runtime.forks import after_fork
from moeforge.runtime.generation import Completion, Generation
from moeforge.runtime.interrupts import deferred_interrupt
from moeforge.runtime.request import Request
from moeforge.runtime.sampling import Sampler, Sampling
from moeforge.runtime.scheduler import Scheduler
from moeforge.runtime.scoring import Scoring
from moeforge.runtime.senders import TRUSTING, Sender
from moeforge.runtime.text_stream import TextStream
from moeforge.runtime.tokenizer import Tokenizer, load_tokenizer

Prompt = str | Sequence[int]

# Far above any real text, so that a huge prompt is refused without the cost of tokenising it.
MAX_CHARACTERS_PER_TOKEN = 256
# The prompt tokens that a CPU computes while other callers wait. A GPU takes a whole chunk in less time.
CPU_TURN = 64


class ChatPrompt(list[int]):
    """Token ids that end where the assistant's turn begins. Their completion is a new text, not a continuation."""


class Settings(TypedDict, total=False):
    max_new_tokens: int  # default 128; a completion also ends when the context is full
    temperature: float  # default 0
    top_k: int | None
    top_p: float
    seed: int | None
    stop: str | Sequence[str]
    ignore_eos: bool
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float] | None
    reuse_prefix: bool  # default True


class Engine:
    """Generates from a bundle. Calls from several threads, and open streams, share one batch."""

    def __init__(self, bundle: Bundle, backend: Backend) -> None:
        self.bundle = bundle
        self.tokenizer = load_tokenizer(bundle)
        self.context = bundle.manifest.dimensions.context
        self.rows = backend.rows
        plan = bundle.manifest.plan
        self._scheduler: Scheduler | None = Scheduler(backend, plan.chunk, plan.chunk if plan.gpu else CPU_TURN)
        self._stepping = threading.Lock()
        self._forked = False
        after_fork(self, Engine._adopt)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, threads: int | None = None, max_batch: int | None = None) -> Self:
        """`threads` defaults to one for each physical core. `max_batch` can lower the bundle's own ceiling."""
        for name, count in {"threads": threads, "max_batch": max_batch}.items():
            if count is not None and count < 1:
                raise RequestError(f"{name} must be 1 or more, not {count}.")
        bundle = open_bundle(Path(path))
        ceiling = bundle.manifest.recipe.max_batch
        return cls(bundle, load_backend(bundle, min(max_batch or ceiling, ceiling), threads))

    def generate(self, prompts: Sequence[Prompt], **settings: Unpack[Settings]) -> list[Completion]:
        """One completion for each prompt. Prompts beyond the batch wait for a free row."""
        if isinstance(prompts, str):
            raise RequestError("generate takes a list of prompts. Put a single prompt in a list.")
        generations = [self.prepare(prompt, **settings) for prompt in prompts]
        for _ in self.run(generations):
            pass
        return [generation.completion() for generation in generations]

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> Iterator[str]:
        """Yields the completion's text in pieces of whole characters."""
        self._require_tokenizer()
        return (piece for piece in self._pieces(self.prepare(prompt, **settings)) if piece)

    def logits(self, prompt: Prompt) -> Floats:
        """The logits after each token of the prompt, [tokens, vocabulary]."""
        tokens = self.tokens(prompt)
        scoring = Scoring(tokens, prefilled=len(tokens))
        for _ in self.run([scoring]):
            pass
        return scoring.outputs["logits"]

    def chat_prompt(self, messages: Sequence[Mapping[str, str]]) -> ChatPrompt:
        """The prompt for the assistant's next turn. Each message has a "role" and a "content"."""
        if not messages or not all(isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages):
            raise RequestError('A chat needs one or more messages, each with a "role" and a "content".')
        self._expect_characters(sum(len(str(value)) for message in messages for value in message.values()))
        return ChatPrompt(self._require_tokenizer().encode_chat(messages))

    def run(self, requests: Sequence[Request]) -> Iterator[None]:
        """Yields after each step until the requests have finished. Closing it early cancels them."""
        try:
            self.submit(requests)
            for request in requests:
                while not request.finished:
                    self.step()
                    yield
                if request.error:
                    raise request.error
        finally:
            for request in requests:
                request.finished = True

    def submit(self, requests: Sequence[Request]) -> None:
        """Adds one caller's requests to the batch. They advance whenever any thread calls `step`."""
        self._open_scheduler().submit(requests)

    def step(self) -> bool:
        """Returns whether there was anything to compute."""
        with self._stepping, deferred_interrupt():
            return self._open_scheduler().step()

    @property
    def rows_in_use(self) -> int:
        """A finished request's row counts until the next step."""
        return self._open_scheduler().rows_in_use

    def close(self) -> None:
        """Frees the weights and the cache now. Otherwise they go with the engine."""
        self._scheduler = None

    def _adopt(self) -> None:
        self._stepping = threading.Lock()  # a thread that stayed with the parent may have held it
        self._forked = True

    def _open_scheduler(self) -> Scheduler:
        if self._forked and self.bundle.manifest.plan.gpu:
            raise BundleError(
                "This engine was loaded before the process forked, and CUDA cannot be used across a fork. "
                'Load it in the child alone, or start the child with multiprocessing\'s "spawn" method.'
            )
        if self._scheduler is None:
            raise RequestError("This engine is closed. Load it again.")
        return self._scheduler

    def _pieces(self, generation: Generation) -> Iterator[str]:
        sent = 0
        for _ in self.run([generation]):
            while sent < len(generation.pieces):
                yield generation.pieces[sent]
                sent += 1
        yield from generation.pieces[sent:]  # another caller's step may have finished it

    def prepare(
        self,
        prompt: Prompt,
        max_new_tokens: int = 128,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        reuse_prefix: bool = True,
        logprobs: int | None = None,
        score_prompt: bool = False,
        sender: Sender = TRUSTING,
    ) -> Generation:
        """A checked request for `run`.

        With `logprobs`, it scores each new token and that many of the likeliest; with `score_prompt`, the prompt too.
        `sender` limits whose prefixes it reuses, and who reuses its own.
        """
        tokens = self.tokens(prompt)
        stops = [stop] if isinstance(stop, str) else list(stop)
        if "" in stops:
            raise RequestError("A stop string must not be empty.")
        if stops:
            self._require_tokenizer()
        if operator.index(max_new_tokens) < 0:
            raise RequestError(f"max_new_tokens must be 0 or more, not {max_new_tokens}.")
        self.expect_known(logit_bias or ())
        sampling = Sampling(temperature, top_k, top_p, seed, presence_penalty, frequency_penalty, logit_bias or {})
        return Generation(
            tokens,
            limit=min(max_new_tokens, self.context - len(tokens) + 1),  # the last token needs no cache slot
            sampler=Sampler(sampling),
            end_tokens=() if ignore_eos else self.bundle.manifest.end_tokens,
            text=self._text_stream(() if isinstance(prompt, ChatPrompt) else tokens, stops),
            logprobs=logprobs,
            score_prompt=score_prompt,
            reuse_prefix=reuse_prefix,
            sender=sender,
        )

    def _text_stream(self, continued: Sequence[int], stops: Sequence[str]) -> TextStream:
        if self.tokenizer is None:
            return TextStream(lambda _: "", (), ())
        return TextStream(self.tokenizer.decode, continued, stops, self.tokenizer.special_tokens_in(stops))

    def tokens(self, prompt: Prompt) -> list[int]:
        """A prompt's token ids, which are checked against the vocabulary and the context."""
        if isinstance(prompt, str):
            self._expect_characters(len(prompt))
            prompt = self._require_tokenizer().encode(prompt)
        try:
            tokens = [operator.index(token) for token in prompt]
        except TypeError as error:
            raise RequestError("A prompt must be a string or a list of token ids.") from error
        if not tokens:
            raise RequestError("The prompt is empty. Give at least one token.")
        if len(tokens) > self.context:
            raise self._too_long(f"{len(tokens)} tokens")
        self.expect_known(tokens)
        return tokens

    def expect_known(self, tokens: Iterable[int]) -> None:
        vocabulary = self.bundle.manifest.dimensions.vocabulary
        if outside := [token for token in tokens if not 0 <= token < vocabulary]:
            raise RequestError(f"Token id {outside[0]} is outside the vocabulary (0 to {vocabulary - 1}).")

    def _expect_characters(self, count: int) -> None:
        if count > MAX_CHARACTERS_PER_TOKEN * self.context:
            raise self._too_long(f"over {MAX_CHARACTERS_PER_TOKEN * self.context} characters")

    def _too_long(self, length: str) -> ContextError:
        return ContextError(
            f"The prompt has {length}, but this bundle's context holds {self.context} tokens. "
            "Shorten it, or build with a larger --max-context."
        )

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError("This bundle has no tokenizer, so it takes and gives token ids only.")
        return self.tokenizer
