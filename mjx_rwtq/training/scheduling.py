"""Scheduling for the host loop: chunk lengths and budgets, background jobs, and stop signals."""

import math
import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from mjx_rwtq.config.settings import Settings

_TARGET_CHUNK_SECONDS = 0.5
_MAX_CHUNK_GROWTH = 4
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class ChunkSchedule:
    """Chooses the number of iterations in each chunk, and tracks the step and time budgets."""

    def __init__(self, settings: Settings, warmup_iterations: int, iteration: int, seconds: float) -> None:
        self._settings, self._warmup_iterations = settings, warmup_iterations
        self._log_interval = settings.count_iterations(settings.log_every)
        self._eval_interval = settings.count_iterations(settings.eval_every)
        self._max_chunk_length = 1
        self.iteration, self.train_seconds, self.iteration_seconds = iteration, seconds, 0.0

    @property
    def steps(self) -> int:
        return self.iteration * self._settings.iteration_steps

    @property
    def is_log_due(self) -> bool:
        return self.iteration % self._log_interval == 0

    @property
    def is_evaluation_due(self) -> bool:
        return self.iteration % self._eval_interval == 0

    @property
    def reached_limit(self) -> str:
        """The setting whose limit has been reached: "steps", "max_seconds", or "" for neither."""
        if self.iteration >= self._settings.iterations:
            return "steps"
        return "max_seconds" if self._seconds_to_limit <= 0 else ""

    @property
    def seconds_left(self) -> float:
        iterations_left = self._settings.iterations - self.iteration
        return min(iterations_left * self.iteration_seconds, self._seconds_to_limit)

    @property
    def fraction_done(self) -> float:
        time_fraction = self.train_seconds / (self._settings.max_seconds or math.inf)
        return max(self.iteration / self._settings.iterations, time_fraction)

    @property
    def _seconds_to_limit(self) -> float:
        return (self._settings.max_seconds or math.inf) - self.train_seconds

    def get_next_length(self) -> int:
        """Return the next chunk's length, which crosses no warm-up, log, evaluation or budget boundary."""
        start = self.iteration
        ends = [self._settings.iterations, self._warmup_iterations]
        ends += [(start // interval + 1) * interval for interval in (self._log_interval, self._eval_interval)]
        return min(self._max_chunk_length, *(end - start for end in ends if end > start))

    def record_chunk(self, length: int, chunk_seconds: float, train_seconds: float) -> None:
        self.iteration += length
        self.train_seconds, self.iteration_seconds = train_seconds, chunk_seconds / length
        target_length = round(min(_TARGET_CHUNK_SECONDS, self._seconds_to_limit) / self.iteration_seconds)
        # Iterations are far slower after the warm-up, when they include updates.
        is_warmup_end = self.iteration == self._warmup_iterations
        growth_limit = 1 if is_warmup_end else _MAX_CHUNK_GROWTH * self._max_chunk_length
        self._max_chunk_length = max(min(target_length, growth_limit), 1)


class BackgroundExecutor:
    """Runs tagged jobs in order on one thread. After one fails, it skips the rest and reraises the error."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1)
        self._pending: deque[tuple[str, Future[None]]] = deque()
        self._has_failed = False

    def submit(self, tag: str, job: Callable[..., None], *arguments: Any) -> None:
        self._pending.append((tag, self._pool.submit(self._run_job, job, *arguments)))

    def has_pending(self, tag: str) -> bool:
        return any(job_tag == tag and not future.done() for job_tag, future in self._pending)

    def wait_for_jobs(self, tag: str | None = None) -> None:
        """Wait for the jobs with `tag`, or for all jobs if it is None."""
        while self._pending and (tag is None or self.has_pending(tag)):
            self._pending.popleft()[1].result()

    def raise_if_failed(self) -> None:
        while self._pending and self._pending[0][1].done():
            self._pending.popleft()[1].result()

    def close(self) -> None:
        self._pool.shutdown()

    def _run_job(self, job: Callable[..., None], *arguments: Any) -> None:
        if not self._has_failed:
            self._has_failed = True  # Remains set if `job` raises.
            job(*arguments)
            self._has_failed = False


class StopSignals:
    """A context manager that records stop signals. Only in the main thread, to which Python delivers them."""

    def __init__(self) -> None:
        self.received = ""  # The name of the first signal.
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> "StopSignals":
        if threading.current_thread() is threading.main_thread():
            for number in _STOP_SIGNALS:
                self._previous_handlers[number] = signal.signal(number, self._record_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _record_signal(self, number: int, _: object) -> None:
        self.received = self.received or signal.Signals(number).name
