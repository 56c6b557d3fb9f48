"""The state of one environment and the output of one step. The states' field names are checkpoint keys."""

from typing import Any, NamedTuple

import jax

from rwtq_envs.task import Memory, Parameters, Snapshot


class PhysicsState(NamedTuple):
    """The fields of `MjData` from which a step recomputes all the others."""

    qpos: jax.Array
    qvel: jax.Array
    act: jax.Array
    time: jax.Array
    qacc_warmstart: jax.Array
    exact: jax.Array  # C MuJoCo's full float64 state, viewed as uint32. Empty on other engines.


class SimState(NamedTuple):
    motion: PhysicsState
    memory: Memory  # The task state.
    observation: jax.Array  # The policy's observation, followed by the privileged observation.
    parameters: Parameters  # The model fields set by domain randomization.
    derived: Parameters  # Offsets to the model constants that depend on `parameters`, if the engine uses any.
    recorded: dict[str, jax.Array] = {}  # noqa: RUF012  The `Dynamics.recorded_fields` of the last step.

    @property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.motion.qpos, self.motion.qvel, self.memory, self.parameters)


class StepOutput(NamedTuple):
    world: SimState  # The next state.
    reward: jax.Array
    terminated: jax.Array
    terms: dict[str, jax.Array]  # The named reward terms, if any.
    overflow: jax.Array | None  # Overflow flags, from an engine with fixed-size contact buffers.
    measures: dict[str, jax.Array]


def merge_logged_values(terms: dict[str, Any], measures: dict[str, Any]) -> dict[str, Any]:
    """Return reward terms and measures under their log keys, in a fixed order."""
    groups = ("reward", terms), ("measure", measures)
    return {f"{prefix}_{name}": values[name] for prefix, values in groups for name in sorted(values)}
