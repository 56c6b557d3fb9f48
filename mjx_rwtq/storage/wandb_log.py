"""Mirrors metrics to Weights & Biases, an optional extra."""

import collections
import contextlib
import importlib.metadata
import importlib.util
import logging
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any

from packaging.version import Version

from mjx_rwtq.config.settings import Settings
from mjx_rwtq.errors import InputError
from mjx_rwtq.storage.metrics import Row

_log = logging.getLogger(__name__)
_MIN_VERSION = "0.19.10"  # The first that supports concurrent runs in a process, one for each seed.
_INSTALL_HINT = "run `pip install --upgrade wandb`, or pass --wandb-project none"
_RECOVERY_HINT = "metrics.jsonl has every row, and the next launch of this run uploads the missing ones."
_SUCCESS_TIMEOUT_SECONDS = 300
_FAILURE_TIMEOUT_SECONDS = 15  # SLURM sends SIGKILL 30 s after SIGTERM, by default.


def check_installed() -> None:
    if importlib.util.find_spec("wandb") is None:
        raise InputError(f"wandb_project needs Weights & Biases; {_INSTALL_HINT}")
    version = importlib.metadata.version("wandb")
    if Version(version) < Version(_MIN_VERSION):
        raise InputError(f"wandb_project needs wandb {_MIN_VERSION} or newer, not {version}; {_INSTALL_HINT}")


class WandbLog:
    """Uploads on a separate thread, so that W&B can neither fail nor block training and checkpoints."""

    def __init__(self, settings: Settings, name: str, run_id: str) -> None:
        import wandb

        try:
            # W&B writes absolute paths, so its files stay in its default directory, outside the run.
            self._run = wandb.init(
                project=settings.wandb_project,
                name=name,
                id=run_id,
                resume="allow",
                reinit="create_new",
                config=settings.values | {"algo": str(settings.algo)},
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise InputError(
                f"Weights & Biases did not start: {error}; run `wandb login` or set WANDB_MODE=offline"
            ) from error

        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._exit_code, self._deadline, self._has_failed = 1, 0.0, False
        self._thread = threading.Thread(target=self._upload_rows, daemon=True)
        self._thread.start()

    def append(self, row: Row) -> None:
        """Queue `row`. It is skipped if an earlier launch has uploaded it."""
        self._rows.put(row)

    def finish(self, exit_code: int) -> None:
        """Request the end of the W&B run, which is shown as failed unless `exit_code` is 0."""
        timeout = _FAILURE_TIMEOUT_SECONDS if exit_code else _SUCCESS_TIMEOUT_SECONDS
        self._exit_code, self._deadline = exit_code, time.monotonic() + timeout
        self._rows.put(None)

    def close(self) -> None:
        """Wait for the upload. The W&B run is marked as failed unless `finish` was called."""
        if not self._deadline:
            self.finish(1)
        self._thread.join(max(self._deadline - time.monotonic(), 0))
        if self._thread.is_alive():
            _log.warning("The upload to Weights & Biases timed out. %s", _RECOVERY_HINT)

    def _upload_rows(self) -> None:
        rows = iter(self._rows.get, None)
        with self._warn_on_failure():
            first_step = self._run.step
            for row in rows:
                if row["steps"] >= first_step:
                    self._run.log(row, step=row["steps"], commit=True)
        collections.deque(rows, maxlen=0)  # After a failure, discard the rows until `finish` is called.
        with self._warn_on_failure():
            try:
                self._run.finish(exit_code=self._exit_code)
            except ConnectionError:
                import wandb

                wandb.teardown()  # The service has exited, and wandb's atexit hook would print a traceback.
                raise

    @contextlib.contextmanager
    def _warn_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A terminated service process causes errors of many types.
            if not self._has_failed:
                _log.warning("Logging to Weights & Biases failed (%s). %s", repr(error)[:200], _RECOVERY_HINT)
            self._has_failed = True


def make_run_id(history: dict[str, Any], seed: int) -> str:
    """Return the W&B run id. W&B cannot delete rows, so the id changes when a launch discards some."""
    rewind_count = sum(launch["discarded_metrics"] for launch in history["starts"])
    return f"{history['id']}-{seed}" + (f"-{rewind_count}" if rewind_count else "")
