"""Progress bars on standard error, and the time that each stage took."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console


class Progress:
    def __init__(self, show: bool) -> None:
        self.console = Console(stderr=True, quiet=not show, markup=False, highlight=False)
        self.show = show
        self.stages: list[tuple[str, float]] = []

    @contextmanager
    def stage(self, title: str) -> Iterator[Callable[[float], None]]:
        """Show a bar, and yield the function that moves it to a share from 0 to 1."""
        columns = (
            rich.progress.TextColumn("{task.description:<44}"),
            rich.progress.BarColumn(24),
            rich.progress.TimeElapsedColumn(),
        )
        start = time.perf_counter()
        with rich.progress.Progress(
            *columns, console=self.console, disable=not self.show, refresh_per_second=4, redirect_stdout=False
        ) as bars:
            bar = bars.add_task(title, total=None)
            yield lambda share: bars.update(bar, total=1, completed=share)
            bars.update(bar, total=1, completed=1)
        self.stages.append((title, time.perf_counter() - start))
