"""Console output: number formatting, log lines for slow phases, and a progress display."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

_log = logging.getLogger(__name__)
_PROGRESS_LINE_INTERVAL_SECONDS = 10

ShowProgress = Callable[[float, str], None]  # Takes the completed fraction and a description.


def format_number(value: float, decimals: int = 0) -> str:
    """Format `value` with at least three significant digits and at least `decimals` decimal places."""
    mantissa, _, exponent = f"{value:.2e}".partition("e")
    if not exponent:  # NaN or infinity.
        return mantissa
    if int(exponent) < -6:
        return f"{value:.2e}"
    return f"{value:,.{max(decimals, 2 - int(exponent) if value else 0)}f}"


def format_with_error(value: float, error: float | None, decimals: int = 0) -> str:
    """Format as "value +- error", or as the value alone if `error` is None."""
    return format_number(value, decimals) + ("" if error is None else f" +- {format_number(error, decimals)}")


@contextlib.contextmanager
def log_phase(name: str, min_seconds: float = 1.0) -> Iterator[None]:
    """Log `name` once the block has run for `min_seconds`, and then its duration when it ends."""
    start_time, timer = time.monotonic(), threading.Timer(min_seconds, _log.info, ("%s...", name))
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
    if (seconds := time.monotonic() - start_time) >= min_seconds:
        _log.info("%s took %.1f s.", name, seconds)


def log_validation_phase(name: str) -> contextlib.AbstractContextManager[None]:
    """Log input validation with a longer delay, so that an error is usually the only output."""
    return log_phase(name, min_seconds=5.0)


@contextlib.contextmanager
def open_progress_display() -> Iterator[ShowProgress]:
    """Yield a callback that writes to stderr: a bar on a terminal, and periodic lines otherwise."""
    if sys.stderr.isatty():
        yield from _open_progress_bar()
    else:
        yield _ProgressLines()


def _open_progress_bar() -> Iterator[ShowProgress]:
    from rich import console, progress

    columns = progress.BarColumn(bar_width=None), progress.TextColumn("{task.description}")
    bar = progress.Progress(
        *columns, console=console.Console(stderr=True), auto_refresh=False, redirect_stdout=False
    )
    task = bar.add_task("", total=1)

    def show_progress(fraction_done: float, description: str) -> None:
        bar.start()  # Deferred to the first update, so that the start-up messages come before the bar.
        bar.update(task, completed=fraction_done, description=description, refresh=True)

    try:
        yield show_progress
    finally:
        if bar.live.is_started:
            bar.stop()


class _ProgressLines:
    def __init__(self) -> None:
        self._next_time = 0.0

    def __call__(self, fraction_done: float, description: str) -> None:
        if time.monotonic() >= self._next_time or fraction_done >= 1:
            self._next_time = time.monotonic() + _PROGRESS_LINE_INTERVAL_SECONDS
            print(f"{fraction_done:4.0%}  {description}", file=sys.stderr, flush=True)
