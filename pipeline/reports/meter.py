"""Shows how far a long task has got: a bar on a terminal, and elsewhere a line now and then."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

LINE_SECONDS = 10.0

log = logging.getLogger(__name__)


@contextmanager
def meter(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with how much of `total` is done."""
    from rich.console import Console
    from rich.progress import Progress

    console, last_line = Console(stderr=True), time.monotonic()
    has_bar = console.is_interactive and log.isEnabledFor(logging.INFO)
    bar = Progress(console=console, transient=True)
    task = bar.add_task(doing, total=total)

    def reach(done: int) -> None:
        nonlocal last_line
        bar.update(task, completed=done)
        if not has_bar and time.monotonic() > last_line + LINE_SECONDS:
            last_line = time.monotonic()
            log.info(f"{doing}: {done / max(total, 1):.0%}")

    with bar if has_bar else nullcontext():
        yield reach
