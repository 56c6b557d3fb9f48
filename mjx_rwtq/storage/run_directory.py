"""The layout of a run directory, and the lock that gives one process write access to it."""

import contextlib
import itertools
import json
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from mjx_rwtq.config import toml_file
from mjx_rwtq.config.identifiers import Algorithm
from mjx_rwtq.config.migrations import migrate_history
from mjx_rwtq.config.settings import Settings, create_settings
from mjx_rwtq.errors import InputError
from mjx_rwtq.policy.policy import Policy
from mjx_rwtq.runtime import files
from mjx_rwtq.user_code.definition import Fingerprint
from mjx_rwtq.user_code.source import TaskSource

CONFIG_FILE, _HISTORY_FILE, _LOCK_FILE = "config.toml", "run.json", ".lock"


@dataclass(frozen=True)
class SeedDirectory:
    """Holds one seed's results. It is the run directory itself, or `seed-N` in a run with several seeds."""

    path: Path

    @property
    def metrics_path(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def tensorboard_path(self) -> Path:
        return self.path / "tensorboard"

    def load_policy(self, name: str) -> Policy | None:
        """Load the policy `name` ("best" or "last"), or return None if it has not been saved."""
        path = self.path / f"{name}.npz"
        return Policy.from_bytes(path.read_bytes(), path) if path.exists() else None

    def save_policy(self, name: str, policy: Policy) -> None:
        files.write_atomically(self.path / f"{name}.npz", policy.to_bytes())


@dataclass(frozen=True)
class RunDirectory:
    """Holds a run's settings (`config.toml`), launch history (`run.json`), checkpoints and results."""

    path: Path

    @staticmethod
    def create(parent: Path, task: str) -> "RunDirectory":
        """Create a directory in `parent` with a unique name, made of `task` and the current time."""
        stem = f"{files.sanitize_filename(task)}-{time.strftime('%Y%m%d-%H%M%S')}"
        names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
        while True:
            path = parent / next(names)
            with _wrap_write_errors(path), contextlib.suppress(FileExistsError):
                path.mkdir(parents=True)
                return RunDirectory(path)

    @property
    def checkpoints_path(self) -> Path:
        return self.path / "checkpoints"

    @property
    def exists(self) -> bool:
        # A config.toml without a run.json may be a user's file, or a copy of a run's.
        return (self.path / CONFIG_FILE).is_file() and (self.path / _HISTORY_FILE).is_file()

    def has_recorded_checkpoint(self) -> bool:
        """Return whether the launch history shows that a checkpoint was ever saved."""
        return any(
            launch["steps"] or launch.get("stopped_by", "diverged") != "diverged"
            for launch in self.load_history()["starts"]
        )

    def load_settings(self, algo: Algorithm | None = None) -> Settings:
        """Load the settings. A custom algorithm has no code in them unless it is passed as `algo`."""
        config = toml_file.ConfigFile(self.path / CONFIG_FILE)
        values = config.read_values(algo)
        if "task" not in values:
            raise InputError(f"{self.path / CONFIG_FILE} names no task; restore it from a backup")
        return create_settings({"steps": None} | values, config.task_defaults, config.resolved_on)

    def load_history(self) -> dict[str, Any]:
        """Load `run.json`: the source of the initial weights, and each launch's versions and devices."""
        path = self.path / _HISTORY_FILE
        try:
            return migrate_history(json.loads(path.read_bytes()))
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}); restore it from a backup") from error

    def was_initialized_from(self, path: Path) -> bool:
        """Compare the source's id and seed, or its name if `path` is deleted or the format is below 4."""
        history = self.load_history()
        if "source" in history and path.exists():
            return read_lineage(path)["source"] | {"steps": 0} == history["source"] | {"steps": 0}
        return path.resolve().as_posix().endswith(f"/{history['initialized_from']}")

    def load_task(self, location: Any = None) -> TaskSource:
        """Load the run's task. `location` is a custom task's class, or its current `FILE:Class`."""
        settings = self.load_settings()
        return TaskSource.from_stored(settings.task, self.load_task_fingerprint(), location, settings.options)

    def load_algo_fingerprint(self) -> Fingerprint | None:
        return self.load_history()["algo"]

    def load_task_fingerprint(self) -> Fingerprint | None:
        return self.load_history()["task"]

    def save(self, settings: Settings, history: dict[str, Any]) -> None:
        self._save_history(history)
        files.write_atomically(self.path / CONFIG_FILE, toml_file.format_config(settings).encode())

    def record_stop(self, reason: str, diverged_seeds: list[int]) -> None:
        history = self.load_history()
        history["starts"][-1] |= {"stopped_by": reason, "diverged_seeds": diverged_seeds}
        self._save_history(history)

    def _save_history(self, history: dict[str, Any]) -> None:
        files.write_atomically(self.path / _HISTORY_FILE, json.dumps(history, indent=2).encode())

    def get_seed_directories(self, settings: Settings) -> list[SeedDirectory]:
        if settings.seeds == 1:
            return [SeedDirectory(self.path)]
        return [SeedDirectory(self.path / f"seed-{seed}") for seed in settings.all_seeds]

    def check_usable(self) -> None:
        """Raise `InputError` unless the path is a run, an empty directory or nonexistent."""
        with _wrap_write_errors(self.path):
            if not self.path.exists() or self.exists:
                return
            if not self.path.is_dir():
                raise InputError(f"{self.path} is a file; pass a directory as --run")
            names = {entry.name for entry in self.path.iterdir() if not files.is_temporary_path(entry)}
        if names not in (set(), {_LOCK_FILE}, {_LOCK_FILE, _HISTORY_FILE}):  # Left by a killed first launch.
            raise InputError(
                f"{self.path} is not empty and is not a run; pass a new or empty directory as --run"
            )

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock out other trainers and delete partial files. The OS releases the lock if the process dies."""
        self.check_usable()
        lock = filelock.FileLock(self.path / _LOCK_FILE, blocking=False)
        with _wrap_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"another process is training {self.path}; stop it, or choose another --run"
                ) from None
        try:
            with _wrap_write_errors(self.path):
                tempfile.TemporaryFile(dir=self.path).close()  # Test write access before compiling.
                for directory in (self.path, *self.path.glob("seed-*")):
                    for partial_path in filter(files.is_temporary_path, directory.iterdir()):
                        partial_path.unlink()
            yield
        finally:
            lock.release()


@contextlib.contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write to {path}: {error.strerror}; pass a writable directory as --run"
        ) from error


def list_checkpoint_steps(checkpoints_path: Path) -> list[int]:
    """Return the sorted step counts of the complete checkpoints. Incomplete ones have other names."""
    return sorted(int(path.name) for path in checkpoints_path.glob("*") if path.name.isdecimal())


def locate_run(path: Path) -> tuple[RunDirectory, list[int]]:
    """Return the run at `path` and its seed indices: all of them, or one if `path` is a `seed-N`."""
    run, parent = RunDirectory(path), RunDirectory(path.resolve().parent)
    if run.exists:
        return run, list(range(run.load_settings().seeds))
    if re.fullmatch(r"seed-\d+", path.resolve().name) and path.is_dir() and parent.exists:
        return parent, [int(path.resolve().name.removeprefix("seed-")) - parent.load_settings().seed]
    problem = "is not a run directory" if path.exists() else "does not exist"
    raise InputError(f"{path} {problem}; pass a directory that `train` wrote")


def locate_seed(path: Path) -> tuple[RunDirectory, int]:
    """Return the run and the seed index at `path`, which must identify a single seed."""
    run, seed_indices = locate_run(path)
    if len(seed_indices) > 1:
        example = run.get_seed_directories(run.load_settings())[0].path
        raise InputError(f"{path} holds {len(seed_indices)} seeds; pass one, such as {example}")
    return run, seed_indices[0]


def find_runs(path: Path) -> list[Path]:
    """Return the runs directly inside `path`. If there are none, `path` itself must be a run."""
    children = [] if RunDirectory(path).exists else sorted(path.glob("*"))
    runs = [child for child in children if RunDirectory(child).exists]
    if not runs:
        locate_run(path)
    return runs or [path]


def read_lineage(path: Path) -> dict[str, Any]:
    """Return the `run.json` entries of a run initialized from the seed at `path`. They hold no path."""
    run, seed_index = locate_seed(path)
    settings, name = run.load_settings(), run.path.resolve().name
    seed, steps = settings.all_seeds[seed_index], max(list_checkpoint_steps(run.checkpoints_path), default=0)
    return {
        "initialized_from": name if settings.seeds == 1 else f"{name}/seed-{seed}",
        "source": {"id": run.load_history()["id"], "seed": seed, "steps": steps},
    }
