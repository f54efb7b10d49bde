import contextlib

import pytest

from tests.serving.servers import in_a_thread


@pytest.fixture(scope="module")
def server(olmoe):
    with in_a_thread(olmoe.bundle) as client:
        yield client


@pytest.fixture
def start(olmoe):
    """Starts a server of the test's own, with these options."""
    with contextlib.ExitStack() as stack:
        yield lambda bundle=olmoe.bundle, **options: stack.enter_context(in_a_thread(bundle, **options))
