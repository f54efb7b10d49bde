import pytest

from moeforge.export import trace

TRACED = {}


@pytest.fixture(scope="module", autouse=True)
def one_trace_for_each_architecture():
    """These tests build hundreds of bundles, and a trace, which has no weights, is most of each build."""
    export = trace._export

    def remembered(spec, context):
        if (spec, context) not in TRACED:
            TRACED[spec, context] = export(spec, context)
        return TRACED[spec, context].clone()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "_export", remembered)
        yield
