"""The host loop. Between chunks it logs, evaluates, saves and checks whether to stop."""

import contextlib
import logging
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator

from mjx_rwtq.errors import InputError, RunError
from mjx_rwtq.policy.policy import Policy
from mjx_rwtq.runtime import hardware, machine
from mjx_rwtq.runtime.console import log_phase
from mjx_rwtq.storage.checkpoints import Checkpoint, CheckpointStore
from mjx_rwtq.storage.metrics import Row
from mjx_rwtq.training import bias, health, state
from mjx_rwtq.training.executor import SeedExecutor
from mjx_rwtq.training.memory import should_save_in_place
from mjx_rwtq.training.progress import Callback, Progress
from mjx_rwtq.training.recorder import Recorder
from mjx_rwtq.training.scheduling import BackgroundExecutor, ChunkSchedule, StopSignals

_log = logging.getLogger(__name__)
_BIAS_STATE_COUNT = 128  # States at which `track_bias` measures the critics.


class TrainRunner:
    """Only reads the training state. A seed that diverges is removed from `rows`, and the others continue."""

    def __init__(
        self,
        executor: SeedExecutor,
        extract_policy: Callable[..., Policy],
        recorders: list[Recorder],
        checkpoints: CheckpointStore,
        resume_seconds: float,
    ) -> None:
        self._executor, self._recorders, self._checkpoints = executor, recorders, checkpoints
        self._settings = settings = executor.loop.settings
        self._extract_policy = extract_policy
        self._bias_meter = bias.BiasMeter(executor.loop, _BIAS_STATE_COUNT) if settings.track_bias else None
        self._background = BackgroundExecutor()
        # Blocking makes the step at which `target_return` is met deterministic, but would leave a GPU idle.
        # On one core, training during an evaluation would only delay it.
        self._is_evaluation_blocking = hardware.get_platform() == "cpu" and (
            settings.target_return is not None or machine.get_core_count() == 1
        )
        self._saved_steps = max(checkpoints.list_steps(), default=None)
        iteration = int(executor.get_seed_state(0).iteration)
        self.schedule = ChunkSchedule(settings, executor.loop.warmup_iterations, iteration, resume_seconds)
        self.rows: dict[int, Row] = {}  # The latest metrics, by seed index.
        self.divergence_messages: dict[int, str] = {}  # By seed.
        self.error: BaseException | None = None  # Stops the run. The caller raises it, after the final save.
        self.write_error: OSError | None = None  # From a log or a policy file.
        self._update_rows(range(settings.seeds))
        for index, policy in self._extract_policies().items():  # Compiles the extractor during start-up.
            recorders[index].restore(policy)

    def run(self, callbacks: Iterable[Callback]) -> str:
        """Train until a stop condition holds, save a checkpoint, and return the stop reason."""
        self._start_time = time.monotonic() - self.schedule.train_seconds
        self._last_save_time = time.monotonic()
        with StopSignals() as signals, contextlib.closing(self._background):
            reason = self._get_stop_reason()
            while not reason:
                self._train_chunk()
                reason = self._get_stop_reason()
                progress = self._make_progress(is_final=bool(reason))
                with self._defer_errors(BaseException):
                    if True in [callback(progress) for callback in callbacks]:
                        reason = reason or "callback"
                reason = reason or signals.received or ("error" if self.error is not None else "")
                if not reason and self._is_save_due():
                    self._save_checkpoint()
            with log_phase("Saving"):
                self._background.wait_for_jobs("save")  # Avoids two copies of the replay buffer in memory.
                self._save_checkpoint()
                self._background.wait_for_jobs()
            return "error" if self.error is not None else signals.received or reason

    @contextlib.contextmanager
    def _defer_errors(self, *error_types: type[BaseException]) -> Iterator[None]:
        """Store an error that leaves the training state valid, so that a checkpoint is saved first."""
        try:
            yield
        except error_types as error:
            if self.error is None:
                self.error = error

    @contextlib.contextmanager
    def _defer_write_error(self) -> Iterator[None]:
        """Stop the run, but only after a checkpoint, which may be writable even if the logs are not."""
        try:
            yield
        except OSError as error:
            self.write_error = self.write_error or error
            self.error = self.error or error

    def _train_chunk(self) -> None:
        schedule, length, chunk_start = self.schedule, self.schedule.get_next_length(), time.monotonic()
        self._executor.advance(length)
        schedule.record_chunk(length, time.monotonic() - chunk_start, time.monotonic() - self._start_time)
        self._background.raise_if_failed()
        seed_count = len(self.rows)
        self._update_rows(list(self.rows))
        if 0 < len(self.rows) < seed_count:  # Later saves would evict the diverged seed's last finite state.
            self._background.submit("log", self._checkpoints.preserve_latest)

        should_evaluate = schedule.is_evaluation_due or bool(schedule.reached_limit)
        if (should_evaluate or schedule.is_log_due) and self.error is None:
            self._submit_rows(should_evaluate)
        if schedule.reached_limit:
            with log_phase("Evaluating the last policy"):
                self._background.wait_for_jobs()
        elif should_evaluate and self._is_evaluation_blocking:
            self._background.wait_for_jobs()

    def _update_rows(self, seed_indices: Iterable[int]) -> None:
        self.rows, metric_names = {}, self._executor.loop.backend.dynamics.metric_names
        stats = self._executor.get_health_stats()
        for index in seed_indices:
            seed = self._settings.all_seeds[index]
            self.rows[index] = {}  # After any error but divergence, the seed is still saved.
            with self._defer_errors(Exception):
                try:
                    self.rows[index] = health.make_metrics_row(
                        stats[index], self.schedule.steps, metric_names
                    )
                except health.DivergedError as error:
                    del self.rows[index]
                    self.divergence_messages[seed] = f"the learner of seed {seed} {error}"
                    if self._settings.seeds > 1:
                        _log.warning("Seed %d %s, and is excluded from now on.", seed, error)

    def _get_stop_reason(self) -> str:
        if self.error is not None:
            return "error"
        if not self.rows:
            return "diverged"
        has_target = self._settings.target_return is not None
        if has_target and all(self._recorders[index].has_met_target for index in self.rows):
            return "target_return"
        return self.schedule.reached_limit

    def _submit_rows(self, should_evaluate: bool) -> None:
        if should_evaluate:
            self._background.wait_for_jobs("evaluate")  # Evaluation lags training by at most one interval.
        policies, tag = (self._extract_policies(), "evaluate") if should_evaluate else ({}, "log")
        for index, metrics in self.rows.items():
            row = metrics | {"train_seconds": round(self.schedule.train_seconds, 3)}
            if should_evaluate and self._bias_meter:
                seed_state = self._executor.get_seed_state(index)
                learner, normalizers = seed_state.learner, seed_state.collection.scales
                measurement = self._bias_meter.measure(learner, normalizers, self.schedule.iteration)
                row |= bias.get_bias_metrics(measurement)
            self._background.submit(tag, self._record_row, index, row, policies.get(index))

    def _record_row(self, seed_index: int, row: Row, policy: Policy | None) -> None:
        if self.write_error:  # The log may end in a partial row.
            return
        with self._defer_errors(InputError, RunError), self._defer_write_error():  # The task may raise.
            self._recorders[seed_index].record(row, policy)

    def _is_save_due(self) -> bool:
        is_due = time.monotonic() - self._last_save_time >= self._settings.checkpoint_seconds
        return is_due and not self._background.has_pending("save")

    def _save_checkpoint(self) -> None:
        """Save after the pending rows: a copy in the background, or a large state in place, blocking."""
        steps = self.schedule.steps
        if steps == self._saved_steps or not self.rows:
            return
        groups, is_in_place = {}, should_save_in_place(self._settings, self._executor.loop.collector.spaces)
        for index, seed_state in enumerate(self._executor.get_checkpoint_states()):
            groups[f"state_{index}"], groups[f"buffer_{index}"] = state.to_arrays(seed_state, is_in_place)
        checkpoint = Checkpoint(steps, groups, {"train_seconds": self.schedule.train_seconds})
        if is_in_place:
            self._background.wait_for_jobs()
            self._write_checkpoint(checkpoint, self._extract_policies())
        else:
            self._background.submit("save", self._write_checkpoint, checkpoint, self._extract_policies())
        self._saved_steps, self._last_save_time = steps, time.monotonic()

    def _write_checkpoint(self, checkpoint: Checkpoint, policies: dict[int, Policy]) -> None:
        for index, policy in policies.items():
            with self._defer_write_error():
                self._recorders[index].log.sync()
                self._recorders[index].directory.save_policy("last", policy)
        self._checkpoints.save(checkpoint, self._settings.keep_checkpoints)

    def _extract_policies(self) -> dict[int, Policy]:
        policies, steps = {}, self.schedule.steps
        for index in self.rows:
            seed_state, seed = self._executor.get_seed_state(index), self._settings.all_seeds[index]
            params = self._executor.loop.get_policy(seed_state)
            policies[index] = self._extract_policy(params, seed_state.collection, seed=seed, steps=steps)
        return policies

    def _make_progress(self, is_final: bool) -> Progress:
        schedule, recorders = self.schedule, self._recorders
        recent_rate = self._settings.iteration_steps / schedule.iteration_seconds
        return Progress(
            steps=schedule.steps,
            train_seconds=schedule.train_seconds,
            steps_per_second=schedule.steps / schedule.train_seconds if is_final else recent_rate,
            seconds_left=0 if is_final else schedule.seconds_left,
            fraction_done=1 if is_final else schedule.fraction_done,
            episode_return=compute_mean(row.get("episode_return") for row in self.rows.values()),
            eval_return=compute_mean(recorder.get_latest_metric("eval_return") for recorder in recorders),
            eval_stderr=_combine_stderrs(
                recorder.get_latest_metric("eval_return_stderr") for recorder in recorders
            ),
            best_return=compute_mean(recorder.best_return for recorder in recorders),
        )


def compute_mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if there are none."""
    available = [value for value in values if value is not None]
    return statistics.fmean(available) if available else None


def _combine_stderrs(stderrs: Iterable[float | None]) -> float | None:
    """Return the standard error of a mean of independent estimates."""
    available = [stderr for stderr in stderrs if stderr is not None]
    return math.hypot(*available) / len(available) if available else None
