import pytest

from moeforge.export import trace

TRACED = {}


@pytest.fixture(autouse=True)
def one_trace_for_each_architecture(monkeypatch):
    """These tests build hundreds of bundles, and a trace, which has no weights, is most of each build."""
    export = trace._export

    def remembered(decoder, example):
        if decoder.spec not in TRACED:
            TRACED[decoder.spec] = export(decoder, example)
        return TRACED[decoder.spec].clone()

    monkeypatch.setattr(trace, "_export", remembered)
