"""Builds and rehearses GPU bundles of tiny models."""

import pytest

from moeforge.engines.rehearsal import load_rehearsal
from moeforge.engines.unpack import stored_weights
from moeforge.gates.rounded_weights import adopt_weights
from moeforge.pipeline import build
from moeforge.runtime import Engine
from moeforge.runtime.bundle import open_bundle
from moeforge.runtime.gpu import find_gpu
from tests.tiny_models import save, tiny_model

without_gpu = pytest.mark.skipif(find_gpu() is not None, reason="shows what happens on a machine with no GPU")


def exact_model(family, **settings):
    """Its weights are bfloat16 numbers, so a right bf16 graph matches transformers to float32's rounding."""
    model = tiny_model(family, **settings)
    for parameter in model.parameters():
        parameter.copy_(parameter.bfloat16())
    return model


def built(model, folder, target, precision=None, **options):
    source = save(model, folder / "source")
    return open_bundle(build(source, output=folder / "bundle", target=target, precision=precision, **options))


def rehearsed(bundle, rows=4):
    return Engine(bundle, load_rehearsal(bundle, rows))


def with_weights_of(bundle, model):
    """Gives transformers' model the bundle's rounded matrices, and returns how far they moved."""
    parameters = [(name.removeprefix("model."), parameter) for name, parameter in model.named_parameters()]
    before = [parameter.clone() for _, parameter in parameters]
    adopt_weights(parameters, stored_weights(bundle.folder))
    return max(float((now - was).norm() / was.norm()) for (_, now), was in zip(parameters, before, strict=True))
