"""Ways for tests to look at a bundle."""

from collections import Counter

import onnx_ir as ir

from moeforge.runtime.scoring import Scoring


def operators(graph):
    return Counter(node.op_type for node in ir.load(graph).graph)


def forced_logits(engine, token_lists, prefilled):
    """Every position's logits for several rows at once, all but the first `prefilled` through cached decode."""
    scorings = [Scoring(tokens, prefilled) for tokens in token_lists]
    for _ in engine.run(scorings):
        pass
    return [scoring.outputs["logits"] for scoring in scorings]
