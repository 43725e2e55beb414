"""Progress bars on stderr, shown only on a terminal."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from dltensor_cli.terminal import screen
from dltensor_cli.terminal.screen import stderr

if TYPE_CHECKING:
    from rich.progress import Progress

_QUIET_SECONDS = 0.2


@contextlib.contextmanager
def byte_progress(verb: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a progress callback, or None in a pipe. The bar appears once the job proves slow."""
    if screen.is_quiet or stderr().console is None:
        yield None
        return
    show_at = time.monotonic() + _QUIET_SECONDS
    bar: Progress | None = None

    def update(done: int, total: int) -> None:
        nonlocal bar
        if bar is None and done < total and time.monotonic() > show_at:
            bar = _byte_bar()
            bar.add_task(verb, total=total, completed=done)
            bar.start()
        if bar is not None:
            label = verb if done < total else "finishing"
            bar.update(bar.task_ids[0], completed=done, total=total, description=label)

    try:
        yield update
    finally:
        if bar is not None:
            bar.stop()


def _byte_bar() -> "Progress":
    from rich import progress

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=None),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=stderr().console,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


@contextlib.contextmanager
def step_progress() -> Iterator[Callable[[str, int, int], None] | None]:
    """Yield a callback that redraws the bar, since a refresh thread would disturb a benchmark."""
    if screen.is_quiet or stderr().console is None:
        yield None
        return
    from rich import progress

    bar = progress.Progress(
        progress.BarColumn(bar_width=24),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=stderr().console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("starting", total=None)

    def update(title: str, done: int, total: int) -> None:
        bar.update(task, description=title, completed=done, total=total, refresh=True)

    with bar:
        yield update
