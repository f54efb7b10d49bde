import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from moeforge.pipeline.errors import PipelineError
from moeforge.pipeline.workspace import workspace_for


def publish(output, text, pause=0):
    with workspace_for(output) as workspace:
        for name in ("first", "second"):
            (workspace.staging / name).write_text(text)
            time.sleep(pause)
        workspace.publish()


def contents(folder):
    return {file.name: file.read_text() for file in folder.glob("[!.]*")}


def test_an_earlier_output_is_replaced_and_nothing_else_is_left(tmp_path):
    publish(tmp_path / "out", "old")
    publish(tmp_path / "out", "new")
    assert contents(tmp_path / "out") == {"first": "new", "second": "new"}
    assert [folder.name for folder in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("ours_first", [False, True])
def test_a_folder_with_a_users_file_is_left_alone(ours_first, tmp_path):
    publish(tmp_path / "out", "old") if ours_first else (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    before = contents(tmp_path / "out")
    with pytest.raises(PipelineError, match=r"holds notes\.txt"):
        publish(tmp_path / "out", "new")
    assert contents(tmp_path / "out") == before


def test_a_bundle_does_not_replace_a_converted_checkpoint(tmp_path):
    with workspace_for(tmp_path / "out", "conversion") as workspace:
        (workspace.staging / "config.json").write_text("{}")
        workspace.publish()
    with pytest.raises(PipelineError, match="no part of an earlier bundle"):
        publish(tmp_path / "out", "new")


def test_a_file_saved_there_during_the_work_is_not_lost(tmp_path):
    publish(tmp_path / "out", "old")
    with workspace_for(tmp_path / "out") as workspace:
        (tmp_path / "out" / "notes.txt").write_text("mine")
        with pytest.raises(PipelineError):
            workspace.publish()
    assert contents(tmp_path / "out")["notes.txt"] == "mine"


def test_an_output_that_a_killed_run_had_moved_aside_is_put_back(tmp_path):
    publish(tmp_path / "out", "old")
    with workspace_for(tmp_path / "out") as killed:
        pass
    killed.staging.mkdir(parents=True)
    (tmp_path / "out").rename(killed.previous)

    with workspace_for(tmp_path / "out"):
        assert contents(tmp_path / "out") == {"first": "old", "second": "old"}


def test_runs_that_write_one_output_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda text: publish(tmp_path / "out", text, pause=0.03), "abcd"))
    assert contents(tmp_path / "out") in [{"first": text, "second": text} for text in "abcd"]
