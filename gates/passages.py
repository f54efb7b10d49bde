"""Chooses the token sequences that a gate runs, so that they cross every boundary an engine has."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from moeforge.export.spec import DecoderSpec
from moeforge.gates.errors import GateInputError
from moeforge.gates.scored_tokens import scored_tokens
from moeforge.gates.texts import Text, probe_texts
from moeforge.runtime import BundleError, Engine, RequestError
from moeforge.runtime.tokenizer import Tokenizer

# How many of each passage's last tokens go through cached decode. The order makes a middle row finish
# first, so that rows move and are used again.
DECODED = (24, 10, 32, 17)
RANDOM, RANDOM_LENGTHS = "Random tokens", (96, 61, 130, 45, 80)
# The first crosses a chunk, and gives KL's tail enough positions.
BRIEF_LENGTHS, BRIEF_DECODED = (576, 29, 40), (4, 2, 3)
SAMPLES, SAMPLE_LENGTH = 4, 80
FIRST_SEED = 1000  # above those of the samples that calibration takes
PAST_BOUNDARY = 64  # tokens beyond a chunk or a window
MAX_POSITIONS = 250_000
NO_TOKEN = -1  # follows the end of a text


@dataclass(frozen=True)
class Passage:
    name: str
    tokens: list[int]
    prefilled: int = 0
    targets: Sequence[int] = ()  # the token that follows each position
    scored: Sequence[bool] = ()  # whether each position's prediction counts towards quality
    sampled: bool = False  # whether the model wrote it

    def part(self, start: int, length: int) -> "Passage":
        cut = slice(start, start + length)
        return replace(self, tokens=self.tokens[cut], targets=self.targets[cut], scored=self.scored[cut])


def choose_passages(engine: Engine, spec: DecoderSpec, texts: Sequence[Text] | None, brief: bool) -> list[Passage]:
    """From the user's texts, else the probe, else random tokens. `brief` takes only the first few."""
    windows = [layer.window for layer in spec.layers if layer.window and layer.window < engine.context]
    longest = min(engine.context, max([engine.bundle.manifest.plan.chunk, *windows]) + PAST_BOUNDARY)
    whole = _probe(engine, spec.vocabulary) if texts is None else _user_text(engine, texts, spec.vocabulary)
    cut = [passage.part(at, longest) for passage in whole for at in range(0, len(passage.tokens) - 1, longest)]
    if not cut:
        raise GateInputError("The text is too short: a gate needs at least 2 tokens in a row.")
    if brief:
        cut = [passage.part(0, length) for passage, length in zip(cut, BRIEF_LENGTHS, strict=False)]
    elif texts is None and all(len(passage.tokens) < longest for passage in cut):
        cut.append(_in_a_row(cut, longest))
    if not scored_positions(cut).any():  # prompts alone
        cut = [replace(passage, scored=[target != NO_TOKEN for target in passage.targets]) for passage in cut]
    return _with_decode(cut, BRIEF_DECODED if brief else DECODED)


def sample_sequences(engine: Engine, start: int | None) -> list[list[int]]:
    """Sequences that the model writes, for one that can read no text. There are none if its logits are not finite."""
    vocabulary, random = engine.bundle.manifest.dimensions.vocabulary, np.random.default_rng(FIRST_SEED)
    generations = [
        engine.prepare(
            [int(random.integers(vocabulary)) if start is None or not 0 <= start < vocabulary else start],
            max_new_tokens=min(SAMPLE_LENGTH, engine.context) - 1,
            temperature=1.0,
            seed=FIRST_SEED + number,
            ignore_eos=True,
            reuse_prefix=False,
        )
        for number in range(SAMPLES)
    ]
    with contextlib.suppress(BundleError):  # the checks say where NaN arises
        for _ in engine.run(generations):
            pass
        return [generation.tokens for generation in generations]
    return []


def with_samples(passages: Sequence[Passage], samples: Sequence[list[int]]) -> list[Passage]:
    """Only the samples are scored. The random passages stay, since they reach more experts."""
    sampled = [replace(_passage("The model's own sample", tokens), sampled=True) for tokens in samples]
    unscored = [replace(passage, scored=[False] * len(passage.tokens)) for passage in passages]
    return [*unscored, *_with_decode(sampled, DECODED)] if samples else list(passages)


def scored_positions(passages: Sequence[Passage]) -> NDArray[np.bool_]:
    return np.array([scored for passage in passages for scored in passage.scored], bool)


def groups(passages: Sequence[Passage], positions: int) -> Iterator[list[Passage]]:
    """Runs of passages with about `positions` tokens each."""
    group: list[Passage] = []
    held = 0
    for passage in passages:
        if held >= positions:
            yield group
            group, held = [], 0
        group.append(passage)
        held += len(passage.tokens)
    yield group


def encode(text: Text, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(text.content) if isinstance(text.content, str) else tokenizer.encode_chat(text.content)


def encode_leniently(text: Text, tokenizer: Tokenizer) -> list[int]:
    return encode(_readable(text, tokenizer), tokenizer)


def _readable(text: Text, tokenizer: Tokenizer) -> Text:
    """A model that has no chat template, or no system role, reads a chat as plain text."""
    try:
        encode(text, tokenizer)
    except RequestError:
        return Text(text.name, text.plain)
    return text


def _passage(name: str, tokens: list[int], scored: Sequence[bool] | None = None) -> Passage:
    """`scored` says which tokens count. Each is predicted at the position before it."""
    scored = [True] * len(tokens) if scored is None else scored
    return Passage(name, tokens, targets=[*tokens[1:], NO_TOKEN], scored=[*scored[1:], False])


def _read(text: Text, tokenizer: Tokenizer, engine: Engine) -> Passage:
    tokens = encode(text, tokenizer)
    return _passage(text.name, tokens, scored_tokens(text, tokens, tokenizer, engine.bundle.manifest.end_tokens))


def _in_a_row(passages: Sequence[Passage], length: int) -> Passage:
    positions = (position for each in passages for position in zip(each.tokens, each.targets, each.scored, strict=True))
    tokens, targets, scored = zip(*itertools.islice(itertools.cycle(positions), length), strict=True)
    return Passage("All passages in a row", list(tokens), targets=targets, scored=scored)


def _with_decode(passages: Sequence[Passage], decoded: Sequence[int]) -> list[Passage]:
    return [
        replace(passage, prefilled=len(passage.tokens) - min(count, len(passage.tokens) // 2))
        for passage, count in zip(passages, itertools.cycle(decoded))
    ]


def _probe(engine: Engine, vocabulary: int) -> list[Passage]:
    if tokenizer := engine.tokenizer:
        passages = [_read(_readable(text, tokenizer), tokenizer, engine) for text in probe_texts()]
        if all(passage.tokens and max(passage.tokens) < vocabulary for passage in passages):
            return passages
    random = np.random.default_rng(0)
    return [_passage(RANDOM, random.integers(vocabulary, size=length).tolist()) for length in RANDOM_LENGTHS]


def _user_text(engine: Engine, texts: Sequence[Text], vocabulary: int) -> list[Passage]:
    if engine.tokenizer is None:
        raise GateInputError("The bundle has no tokenizer, so it cannot read a text. Leave out --text.")
    passages, count = [], 0
    for text in texts:
        try:
            count += len(encode(text, engine.tokenizer))
            if count > MAX_POSITIONS:
                raise GateInputError(
                    f"A gate takes at most {MAX_POSITIONS} tokens, and {text.name} passes that. Shorten it."
                )
            passages.append(_read(text, engine.tokenizer, engine))
        except RequestError as error:
            raise GateInputError(f"{text.name}: {error}") from error
        if max(passages[-1].tokens, default=0) >= vocabulary:
            raise GateInputError(f"{text.name} has tokens that the tokenizer knows and the model does not.")
    return passages
