import pytest
import torch

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def poisoned_outputs():
    """In this mode torch fills each new tensor with NaN or the largest integer, so an unwritten element shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    assert torch.empty(1).isnan()
    yield
    torch.use_deterministic_algorithms(False)
