import shutil
from itertools import count
from pathlib import Path

import pytest

from moeforge.export.mistral.convert import convert
from tests.export.mistral.native_folders import CHECKPOINTS


@pytest.fixture
def native(tmp_path):
    """Gives a copy of a test checkpoint that a test may change."""
    return lambda name: Path(shutil.copytree(CHECKPOINTS / name, tmp_path / name))


@pytest.fixture
def converted(tmp_path):
    """Converts a folder into a fresh one."""
    numbers = count()

    def run(source, **options):
        destination = tmp_path / f"converted-{next(numbers)}"
        destination.mkdir()
        convert(source, destination, **options)
        return destination

    return run
