"""Progress bars, on standard error."""

import contextlib
from collections.abc import Iterator

from rich import progress as bars
from rich.console import Console

from moeforge.runtime.progress import Advance, Progress


@contextlib.contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each stage on a terminal; in a log, a line as each begins."""
    errors = Console(stderr=True, highlight=False)
    display = bars.Progress(
        bars.TextColumn("{task.description}"),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn(),
        console=errors,
        redirect_stdout=False,
        disable=not errors.is_terminal,
    )

    def finish_last() -> None:
        if display.tasks:
            display.update(display.task_ids[-1], total=1, completed=1)

    def begin(stage: str) -> Advance:
        if not errors.is_terminal:
            errors.print(f"{stage}...")
        elif not display.tasks:
            display.start()  # only now, so that it does not fight the Hub's own download bars
        finish_last()
        task = display.add_task(stage, total=None)
        return lambda done, total: display.update(task, completed=done, total=total)

    try:
        yield begin
        finish_last()
    finally:
        if errors.is_terminal and display.tasks:
            display.stop()
