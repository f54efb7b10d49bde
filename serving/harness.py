"""A bundle as a model of lm-evaluation-harness. Needs the `lm-eval` extra.

python -m moeforge.serving.harness run --model moeforge --model_args bundle=BUNDLE --tasks hellaswag
"""

import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import lm_eval.models  # noqa: F401 - the harness registers its own models only if it finds the registry empty
import xxhash
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from moeforge.runtime import BundleError, Engine, RequestError
from moeforge.runtime.generation import Generation
from moeforge.runtime.likelihood import Likelihood
from moeforge.runtime.request import Request

AT_ONCE = 256  # requests, between which results go to the harness's cache

Item = TypeVar("Item")
AnyRequest = TypeVar("AnyRequest", bound=Request)


class BundleLM(TemplateLM):  # type: ignore[misc]
    """Tokenises and truncates as the harness's `hf` model does, so that the two can be compared."""

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        threads: int | None = None,
        max_length: int | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        device: object = None,
    ) -> None:
        """The harness passes the last three to every model. A bundle has its own rows and its own target."""
        super().__init__()
        self._engine = Engine.load(bundle, threads=threads)
        if self._engine.tokenizer is None:
            raise BundleError(f"{bundle} has no tokenizer, so it cannot read a task. Build from a model that has one.")
        self._tokenizer = self._engine.tokenizer
        self.max_length = max_length or self._engine.context
        if not 0 < self.max_length <= self._engine.context:
            raise RequestError(f"max_length must be from 1 to the bundle's context, {self._engine.context}.")

    @property
    def eot_token_id(self) -> int:
        if (token := self._tokenizer.special_token("eos_token")) is None:
            raise BundleError("The bundle's tokenizer has no end token, which the harness needs to begin a text.")
        return token

    @property
    def prefix_token_id(self) -> int:
        token = self._tokenizer.special_token("bos_token")
        return self.eot_token_id if token is None else token

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of prompts."""
        return xxhash.xxh3_64_hexdigest(repr(self._engine.bundle.manifest.files).encode())

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            start = self._tokenizer.decode([self.prefix_token_id], skip_special_tokens=False)
            add_special_tokens = not string.startswith(start)
        return self._tokenizer.encode(string, add_special_tokens)

    def apply_chat_template(self, chat_history: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        text = self._tokenizer.chat_template.render(chat_history, add_generation_prompt)
        if add_generation_prompt:
            return text
        # The last message is the beginning of an answer, so what the template closes it with has to go.
        begun = chat_history[-1]["content"]
        begun = begun if begun in text else begun.strip()
        return text[: text.rindex(begun) + len(begun)]

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        results = []
        for (texts, *_), scored in self._run(requests, lambda each: self._likelihood(*each[1:]), disable_tqdm):
            results.append((scored.logprob, scored.greedy))
            self.cache_hook.add_partial("loglikelihood", texts, results[-1])
        return results

    def loglikelihood_rolling(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[float]:
        results = []
        for request in tqdm(requests, disable=disable_tqdm):
            windows = get_rolling_token_windows(
                self.tok_encode(*request.args), self.prefix_token_id, self.max_length, 1
            )
            pairs = list(map(make_disjoint_window, windows))
            results.append(sum(each.logprob for _, each in self._run(pairs, lambda p: self._likelihood(*p), True)))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
        return results

    def generate_until(self, requests: Sequence[Instance], disable_tqdm: bool = False) -> list[str]:
        results = []
        for request, generation in self._run(requests, lambda each: self._generation(*each.args), disable_tqdm):
            results.append(generation.completion().text)
            self.cache_hook.add_partial("generate_until", request.args, results[-1])
        return results

    def _likelihood(self, context: list[int], continuation: list[int]) -> Likelihood:
        if len(continuation) > self.max_length:
            raise RequestError(f"An answer has {len(continuation)} tokens, over max_length ({self.max_length}).")
        tokens = (context + continuation)[-self.max_length - 1 :]  # the last token is only predicted
        self._engine.expect_known(tokens)
        return Likelihood(tokens, len(continuation))

    def _generation(self, context: str, asked: Mapping[str, Any]) -> Generation:
        settings = normalize_gen_kwargs(dict(asked))
        if unknown := settings.keys() - {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k"}:
            raise RequestError(f"The task's generation_kwargs has {', '.join(sorted(unknown))}: not implemented.")
        if (room := self.max_length - settings["max_gen_toks"]) < 1:
            raise RequestError(f"max_gen_toks leaves no room for a prompt in {self.max_length} tokens. Lower it.")
        return self._engine.prepare(
            self.tok_encode(context)[-room:],
            max_new_tokens=settings["max_gen_toks"],
            temperature=float(settings.get("temperature", settings["do_sample"])),
            top_k=settings.get("top_k") or None,
            top_p=settings.get("top_p", 1.0),
            seed=random.getrandbits(64),  # the harness seeds this generator
            stop=[stop for stop in settings["until"] if stop],
            reuse_prefix=False,
        )

    def _run(
        self, items: Sequence[Item], prepare: Callable[[Item], AnyRequest], quiet: bool
    ) -> Iterator[tuple[Item, AnyRequest]]:
        with tqdm(total=len(items), disable=quiet) as bar:
            for start in range(0, len(items), AT_ONCE):
                some = items[start : start + AT_ONCE]
                requests = list(map(prepare, some))
                for _ in self._engine.run(requests):
                    bar.update(start + sum(request.finished for request in requests) - bar.n)
                yield from zip(some, requests, strict=True)


register_model("moeforge")(BundleLM)

if __name__ == "__main__":
    cli_evaluate()
