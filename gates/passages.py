"""Chooses the token sequences that a gate runs, so that they cross every boundary an engine has."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from moeforge.export.spec import DecoderSpec
from moeforge.gates.errors import GateInputError
from moeforge.gates.texts import Text, probe_texts
from moeforge.runtime import Engine, RequestError
from moeforge.runtime.tokenizer import Tokenizer

# How many of each passage's last tokens go through cached decode. The order makes a middle row finish
# first, so that rows move and are used again.
DECODED = (24, 10, 32, 17)
RANDOM_LENGTHS = (96, 61, 130, 45, 80)
BRIEF_LENGTHS, BRIEF_DECODED = (
    (576, 29, 40),
    (4, 2, 3),
)  # the first crosses a chunk, and gives KL's tail enough positions
PAST_BOUNDARY = 64  # tokens beyond a chunk or a window
MAX_POSITIONS = 250_000

Named = tuple[str, list[int]]


@dataclass(frozen=True)
class Passage:
    name: str
    tokens: list[int]
    prefilled: int


def choose_passages(engine: Engine, spec: DecoderSpec, texts: Sequence[Text] | None, brief: bool) -> list[Passage]:
    """From the user's texts, else the probe, else random tokens. `brief` takes only the first few."""
    windows = [layer.window for layer in spec.layers if layer.window and layer.window < engine.context]
    longest = min(engine.context, max([engine.bundle.manifest.plan.chunk, *windows]) + PAST_BOUNDARY)
    named = _probe(engine, spec.vocabulary) if texts is None else _user_text(engine, texts, spec.vocabulary)
    cut = [(name, tokens[at : at + longest]) for name, tokens in named for at in range(0, len(tokens) - 1, longest)]
    if not cut:
        raise GateInputError("The text is too short: a gate needs at least 2 tokens in a row.")
    if brief:
        cut = [(name, tokens[:length]) for (name, tokens), length in zip(cut, BRIEF_LENGTHS, strict=False)]
    elif texts is None and all(len(tokens) < longest for _, tokens in cut):
        endless = itertools.cycle(token for _, tokens in cut for token in tokens)
        cut.append(("All passages in a row", list(itertools.islice(endless, longest))))
    return [
        Passage(name, tokens, prefilled=len(tokens) - min(decoded, len(tokens) // 2))
        for (name, tokens), decoded in zip(cut, itertools.cycle(BRIEF_DECODED if brief else DECODED))
    ]


def groups(passages: Sequence[Passage], positions: int) -> Iterator[list[Passage]]:
    """Runs of passages with about `positions` tokens each."""
    group: list[Passage] = []
    for passage in passages:
        if sum(len(member.tokens) for member in group) >= positions:
            yield group
            group = []
        group.append(passage)
    yield group


def encode(text: Text, tokenizer: Tokenizer) -> list[int]:
    return tokenizer.encode(text.content) if isinstance(text.content, str) else tokenizer.encode_chat(text.content)


def _probe(engine: Engine, vocabulary: int) -> list[Named]:
    if engine.tokenizer:
        named = [(text.name, encode_leniently(text, engine.tokenizer)) for text in probe_texts()]
        if all(tokens and max(tokens) < vocabulary for _, tokens in named):
            return named
    random = np.random.default_rng(0)
    return [("Random tokens", random.integers(vocabulary, size=length).tolist()) for length in RANDOM_LENGTHS]


def encode_leniently(text: Text, tokenizer: Tokenizer) -> list[int]:
    """A model that has no chat template, or no system role, reads the chat as plain text."""
    try:
        return encode(text, tokenizer)
    except RequestError:
        return tokenizer.encode(text.plain)


def _user_text(engine: Engine, texts: Sequence[Text], vocabulary: int) -> list[Named]:
    if engine.tokenizer is None:
        raise GateInputError("The bundle has no tokenizer, so it cannot read a text. Leave out --text.")
    named = []
    for text in texts:
        try:
            named.append((text.name, encode(text, engine.tokenizer)))
        except RequestError as error:
            raise GateInputError(f"{text.name}: {error}") from error
        if max(named[-1][1], default=0) >= vocabulary:
            raise GateInputError(f"{text.name} has tokens that the tokenizer knows and the model does not.")
    if (count := sum(len(tokens) for _, tokens in named)) > MAX_POSITIONS:
        raise GateInputError(f"The text has {count} tokens, and a gate takes at most {MAX_POSITIONS}. Shorten it.")
    return named
