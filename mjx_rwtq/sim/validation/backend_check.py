"""The startup check: compares a backend with a reference backend on the same states, and times it."""

import hashlib
import itertools
import textwrap
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import mujoco
import numpy as np
from mujoco import batch

from mjx_rwtq.compiler import Kernel, cache
from mjx_rwtq.runtime import files, hardware
from mjx_rwtq.runtime.console import log_phase
from mjx_rwtq.sim.backends.batching import Backend, make_jax_backend, make_mujoco_backend
from mjx_rwtq.sim.backends.mujoco_engine import disable_hidden_state, suppress_mujoco_log
from mjx_rwtq.sim.episodes import select_envs
from mjx_rwtq.sim.models import count_substeps
from mjx_rwtq.sim.numerical_errors import MAX_STABLE_SPEED, detect_divergence
from mjx_rwtq.sim.state import SimState, StepOutput
from mjx_rwtq.sim.validation import reference_samples
from mjx_rwtq.sim.validation.reference_samples import SAMPLE_SIZE, ReferenceSample, ReferenceSampler

MEDIAN_TOLERANCE, P90_TOLERANCE = 1e-3, 1e-2
_DIVERGENCE_STEPS = 16
_MIN_CONVERGENT_ITERATIONS = 4  # With fewer, C MuJoCo's solver is the likely cause of a mismatch.
_ALL_ROWS = np.ones(SAMPLE_SIZE, bool)


def find_mismatch(candidate: Backend, batch_size: int = SAMPLE_SIZE) -> str:
    """Describe how `candidate` differs from its reference, or return "". A kernel's result is cached."""
    if not (isinstance(candidate.start, Kernel) and isinstance(candidate.step, Kernel)):
        return _run_check(candidate, batch_size)
    device, model = hardware.get_device(), candidate.dynamics.model
    versions = device.client.platform_version, jax.__version__, mujoco.__version__
    digest = hashlib.sha256(f"{batch_size} {device.device_kind} {versions}".encode())
    for kernel in candidate.start, candidate.step:
        digest.update(kernel.code + kernel.tables.tobytes())
    for source_path in reference_samples.__file__, __file__:
        digest.update(Path(source_path).read_bytes())
    if model:  # A change in a field that MJX ignores leaves the kernel's code unchanged.
        model_bytes = np.zeros(mujoco.mj_sizeModel(model), np.uint8)
        mujoco.mj_saveModel(model, None, model_bytes)
        digest.update(model_bytes.data)
    path = files.get_cache_directory() / "checks" / digest.hexdigest()
    return cache.load_or_build(path, lambda: _run_check(candidate, batch_size).encode()).decode()


def _run_check(candidate: Backend, batch_size: int) -> str:
    dynamics = candidate.dynamics
    reference = make_mujoco_backend(dynamics) if dynamics.model else make_jax_backend(dynamics)
    reference_name = reference.display_name
    with log_phase(f"Checking {candidate.display_name} against {reference_name}"):
        differences = find_differences(candidate, ReferenceSampler(reference), batch_size)
    if not differences:
        return ""
    first, *others = differences
    message = f"{candidate.display_name} differs from {reference_name} in {first}, {differences[first]}"
    if dynamics.model and (iterations := dynamics.model.opt.iterations) < _MIN_CONVERGENT_ITERATIONS:
        return f'{message}; the model has iterations="{iterations}", and may need more to converge'
    listing = textwrap.shorten(", ".join(others), 80, placeholder=" ...")
    return f"{message}, and in {listing}" if listing else message


def find_differences(
    candidate: Backend, reference: ReferenceSampler, batch_size: int, rollouts: ReferenceSample | None = None
) -> dict[str, str]:
    """Map each quantity that differs to the size of its error, for the first sample that has any."""
    rollouts = rollouts or reference.sample_rollouts()
    samples = itertools.chain([(rollouts, np.full(SAMPLE_SIZE, ""))], reference.sample_extremes(rollouts))
    for sample, labels in samples:
        comparison, differences = BackendComparison(candidate, sample, batch_size), {}
        for label in np.unique(labels[labels != ""]):
            if not (errors := comparison.compute_state_errors(labels == label)).median < MEDIAN_TOLERANCE:
                differences[f"contacts of {label}"] = f"by {errors}"
        differences |= {name: f"by {errors}" for name, errors in comparison.find_large_errors().items()}
        if not differences and (count := comparison.count_divergences(reference)):
            differences["stability"] = f"by diverging {count} times"
        if differences:
            return differences
    return {}


class ErrorPercentiles(NamedTuple):
    """Percentiles, over states, of the largest error after one step."""

    median: float
    p90: float

    @staticmethod
    def from_errors(errors: np.ndarray) -> "ErrorPercentiles":
        return ErrorPercentiles(*np.percentile(errors, [50, 90], method="higher").tolist())

    @property
    def is_acceptable(self) -> bool:
        """A wrong backend fails in most states, a correct one only in a few at a contact's threshold."""
        return self.median < MEDIAN_TOLERANCE and self.p90 < P90_TOLERANCE

    def __str__(self) -> str:
        return f"{self.median:.1e} at the median and {self.p90:.1e} at the 90th percentile"


class BackendComparison:
    """Reproduces `sample` on `backend`, tiled to fill `batch_size` environments."""

    def __init__(self, backend: Backend, sample: ReferenceSample, batch_size: int = SAMPLE_SIZE) -> None:
        self._dynamics, self._rows = backend.dynamics, np.arange(max(batch_size, SAMPLE_SIZE)) % SAMPLE_SIZE
        self._expected: ReferenceSample = _take_rows(sample, self._rows)
        snapshots, _, states, controls, _ = self._expected
        initial = jax.device_get(hardware.jit_unoptimized(backend.start)(snapshots))
        if states.motion.exact.shape != initial.motion.exact.shape:
            states = states._replace(motion=states.motion._replace(exact=initial.motion.exact))
        is_first = reference_samples.ROLLOUT_FRACTIONS[self._rows] == 0
        states = states._replace(derived=initial.derived)
        states = hardware.jit_unoptimized(select_envs)(is_first, initial, states)
        self._step, self._inputs = jax.jit(backend.step), jax.device_put((states, controls))
        outputs = jax.device_get(self._step(*self._inputs))
        self.actual = ReferenceSample(snapshots, initial, states, controls, outputs)
        backend.raise_if_failed()

    def compute_state_errors(self, mask: np.ndarray = _ALL_ROWS) -> ErrorPercentiles:
        """Compute the absolute errors of `qpos`, `qvel` and `act` over the sample's rows in `mask`."""
        actual, expected = (np.hstack(x.outputs.world.motion[:3]) for x in (self.actual, self._expected))
        errors = _compute_absolute_errors(actual, expected)[mask[self._rows]]
        return ErrorPercentiles.from_errors(errors.max(axis=1, initial=0))

    def find_large_errors(self) -> dict[str, ErrorPercentiles]:
        """Return the errors of all results of a reset or a step that exceed the tolerances, by name."""
        errors = {"the physics state": self.compute_state_errors()}
        typical_reward = np.median(abs(np.nan_to_num(self._expected.outputs.reward[:SAMPLE_SIZE])))
        for field, suffix in ("outputs", ""), ("initial_states", " at a reset"):
            columns = (self._iterate_columns(getattr(x, field)) for x in (self.actual, self._expected))
            for (name, actual), (_, expected) in zip(*columns, strict=True):
                # Forces are large and rewards may be tiny, so errors are relative.
                floor = min(typical_reward or 1, 1) if name.startswith("reward") else 1
                relative = _compute_absolute_errors(actual, expected) / (floor + abs(np.nan_to_num(expected)))
                percentiles = ErrorPercentiles.from_errors(relative)
                if not percentiles.is_acceptable and name not in errors:
                    errors[name + suffix] = percentiles
        return {name: percentiles for name, percentiles in errors.items() if not percentiles.is_acceptable}

    def count_divergences(self, reference: ReferenceSampler) -> int:
        """Roll out from the sample, and count the steps that diverge where `reference` is clearly stable."""
        states, is_running, count = self._inputs[0], np.ones(len(self._rows), bool), 0
        for _ in range(_DIVERGENCE_STEPS):
            controls = np.asarray(reference.sample_controls())[self._rows]
            next_states = self._step(states, controls).world
            rows = np.flatnonzero(is_running & detect_divergence(self._dynamics, next_states))
            for start in range(0, len(rows), SAMPLE_SIZE):
                count += self._count_stable(reference, states, controls, rows[start : start + SAMPLE_SIZE])
            states, is_running[rows] = next_states, False
        return count

    def _count_stable(
        self, reference: ReferenceSampler, states: SimState, controls: np.ndarray, rows: np.ndarray
    ) -> int:
        """Step `rows` of `states` on `reference`, padded to its batch size, and count the stable results."""
        inputs = states, controls, self._expected.states
        states, controls, template = _take_rows(inputs, np.resize(rows, SAMPLE_SIZE))
        physics = states.motion._replace(exact=np.zeros_like(template.motion.exact))
        expected = reference.step(states._replace(motion=physics, derived=template.derived), controls).world
        return int((~detect_divergence(self._dynamics, expected, MAX_STABLE_SPEED))[: len(rows)].sum())

    def measure_throughput(self) -> float:
        seconds = timeit.repeat(lambda: jax.block_until_ready(self._step(*self._inputs)), number=1, repeat=5)
        return len(self._rows) / min(seconds)

    def measure_mujoco_throughput(self, thread_count: int = 1) -> float:
        """Measure the steps per second of `mujoco.batch` alone. The sample must come from C MuJoCo."""
        dynamics, states = self._dynamics, self._expected.states
        sims = batch.Batch(disable_hidden_state(dynamics.model), SAMPLE_SIZE, thread_count)
        substep_count = count_substeps(dynamics.task, dynamics.model)
        inputs = jax.vmap(dynamics.checked_task.inputs)(states.memory, self._expected.controls, states.motion)

        def set_states() -> None:
            sims.state[:] = np.ascontiguousarray(states.motion.exact[:SAMPLE_SIZE]).view(np.float64)
            for name, values in inputs.items():
                sims.bind(name)[:] = values[:SAMPLE_SIZE]

        with suppress_mujoco_log():
            seconds = timeit.repeat(lambda: sims.step(nstep=substep_count), set_states, number=1)
        return SAMPLE_SIZE / min(seconds)

    def _iterate_columns(self, result: StepOutput | SimState) -> Iterator[tuple[str, np.ndarray]]:
        state = result.world if isinstance(result, StepOutput) else result
        arrays: dict[str, Any] = {"observation": state.observation}
        if isinstance(result, StepOutput):
            arrays |= {"reward": result.reward, "terminated": result.terminated}
            arrays |= {f"reward[{name!r}]": term for name, term in result.terms.items()}
            arrays |= {f"measures[{name!r}]": value for name, value in result.measures.items()}
        # An external simulator's state includes solver scratch values. The first steps cover the rest.
        if self._dynamics.model:
            for path, leaf in jax.tree.leaves_with_path(state.memory):
                arrays[f"memory{jax.tree_util.keystr(path)}"] = leaf
        for name, values in arrays.items():
            for index in np.ndindex(values.shape[1:]):
                yield name + (str(list(index)) if index else ""), values[:, *index].astype(np.float64)


def _take_rows(tree: Any, rows: np.ndarray) -> Any:
    return jax.tree.map(lambda x: x[rows], jax.device_get(tree))


def _compute_absolute_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return |actual - expected|: 0 where both are NaN, and infinity where only one is."""
    with np.errstate(invalid="ignore"):
        is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        return np.where(is_equal, 0, np.nan_to_num(abs(actual - expected), nan=np.inf, posinf=np.inf))
