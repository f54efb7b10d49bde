"""Recovers the merge list that `tokenizers` needs from a vocabulary that only ranks its tokens."""

from collections.abc import Mapping


def merges_from_ranks(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece and Tekken join whichever neighbours form the token of lowest rank."""
    pairs = [
        (token[:cut], token[cut:])
        for token in ranks
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    # Both break a tie to the left, where the longer part has grown. It matters in runs of spaces.
    return sorted(pairs, key=lambda pair: (ranks[pair[0] + pair[1]], -len(pair[0])))
