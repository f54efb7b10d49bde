"""The JSON of OpenAI's answers, whole or in chunks."""

import functools
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from moeforge.runtime.logprobs import Score
from moeforge.runtime.tokenizer import Tokenizer
from moeforge.serving.bodies import Body
from moeforge.serving.choices import Choice

Json = dict[str, Any]


class Reply(ABC):
    ID_PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, model: str, body: Body, choices: Sequence[Choice], tokenizer: Tokenizer | None) -> None:
        self.choices = choices
        self._body = body
        self._shows_ids = body.return_token_ids or tokenizer is None
        self._bytes = functools.cache(tokenizer.token_bytes if tokenizer else lambda token: b"")
        self._envelope: Json = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": self.CHUNK if body.stream else self.WHOLE,
            "created": int(time.time()),
            "model": model,
        }
        if body.stream_options.include_usage:
            self._envelope["usage"] = None

    def whole(self) -> Json:
        """Once every choice has finished."""
        choices = [self._tell(choice, len(choice.generation.pieces), finished=True) for choice in self.choices]
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def chunks(self) -> Iterator[Json]:
        """One for each token since the last call. They are made as they are taken, so none queue for a slow reader."""
        for choice in self.choices:
            generation = choice.generation
            finished = generation.finished and not generation.error  # read first: the worker is still appending
            count = len(generation.pieces)
            while not choice.ended and (finished or choice.sent < count):
                end = min(choice.sent + 1, count)
                yield self._envelope | {"choices": [self._tell(choice, end, finished and end == count)]}
        if self._body.stream_options.include_usage and self.ended:
            yield self._envelope | {"choices": [], "usage": self._usage()}

    @property
    def ended(self) -> bool:
        return all(choice.ended for choice in self.choices)

    def _tell(self, choice: Choice, end: int, finished: bool) -> Json:
        """What the client has not had of a choice's first `end` tokens."""
        generation = choice.generation
        news = {"index": choice.index, **self._content(choice, slice(choice.sent, end))}
        news["finish_reason"] = generation.finish_reason if finished else None
        if self._shows_ids:
            news["token_ids"] = generation.tokens[
                generation.prompt_length + choice.sent : generation.prompt_length + end
            ]
        choice.sent, choice.begun, choice.ended = end, True, finished
        return news

    @abstractmethod
    def _content(self, choice: Choice, new: slice) -> Json:
        """The text and log-probabilities of the `new` tokens."""

    def _usage(self) -> Json:
        prompts = [choice.generation for choice in self.choices[:: self._body.n]]
        read = sum(generation.prompt_length for generation in prompts)
        written = sum(choice.sent for choice in self.choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(generation.reused for generation in prompts)},
        }

    def _name(self, token: int) -> str:
        spelled = self._bytes(token)
        try:
            return spelled.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)


class CompletionReply(Reply):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def _content(self, choice: Choice, new: slice) -> Json:
        echoed = choice.echo.text if choice.echo and not choice.begun else ""
        logprobs = None if choice.generation.logprobs is None else self._logprobs(choice, new)
        return {"text": echoed + "".join(choice.generation.pieces[new]), "logprobs": logprobs}

    def _logprobs(self, choice: Choice, new: slice) -> Json:
        generation, echo = choice.generation, choice.echo
        scores, unscored = generation.scores[new], []
        offsets = [offset + (len(echo.text) if echo else 0) for offset in generation.offsets[new]]
        if echo and not choice.begun:
            unscored = generation.tokens[:1]  # nothing predicts the first token
            scores, offsets = generation.prompt_scores + scores, echo.offsets + offsets
        blanks = [None] * len(unscored)
        return {
            "tokens": [self._name(token) for token in unscored + [score.token for score in scores]],
            "token_logprobs": [*blanks, *(score.logprob for score in scores)],
            "top_logprobs": [*blanks, *map(self._likeliest, scores)],
            "text_offset": offsets,
        }

    def _likeliest(self, score: Score) -> dict[str, float]:
        """And the token itself, as OpenAI gives it. Of two tokens with one name, the likelier stands."""
        named: dict[str, float] = {}
        for token, logprob in (*score.top, (score.token, score.logprob)):
            named.setdefault(self._name(token), logprob)
        return named


class ChatReply(Reply):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, choice: Choice, new: slice) -> Json:
        generation = choice.generation
        message = ({} if choice.begun else {"role": "assistant"}) | {"content": "".join(generation.pieces[new])}
        entries = [
            self._entry(score.token, score.logprob) | {"top_logprobs": [self._entry(*each) for each in score.top]}
            for score in generation.scores[new]
        ]
        logprobs = None if generation.logprobs is None else {"content": entries, "refusal": None}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self._name(token), "logprob": logprob, "bytes": list(self._bytes(token))}
