"""The `Task` interface: a MuJoCo model, and pure JAX functions that describe one environment."""

import abc
import codecs
import functools
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from numpy.typing import ArrayLike

from rwtq_envs.mujoco_warnings import filter_model_warnings

Data = Any  # The array fields of `mujoco.MjData`, as read-only JAX arrays.
Memory = Any  # The task state: any pytree of arrays.
SharedState = Any  # The state that all environments share: any pytree of arrays.
Parameters = dict[str, jax.Array]  # Values for fields of `mujoco.MjModel`, such as "body_mass".
Named = dict[str, jax.Array]
Observation = jax.Array | Named
Reward = jax.Array | Named


class Snapshot(NamedTuple):
    """The state of one environment between two steps: `qpos` [nq], `qvel` [nv] and the task state."""

    qpos: jax.Array
    qvel: jax.Array
    memory: Memory = ()
    parameters: Parameters = {}  # noqa: RUF012
    """Domain randomization: the `MjModel` fields that this episode replaces, each in its full shape."""


class Task(abc.ABC):
    """One environment. The trainer adds batching, the time limit and the physics backend.

    JAX traces the methods, so they must be pure. `data` has the array fields of `mujoco.MjData`, `memory` is
    the task state, and `action` is a vector [action_size] within `action_range`.
    """

    model_file: str
    """The path of an MJCF file, relative to the Python file that sets this attribute."""
    keyframe: str | None = None
    """The name of the keyframe that episodes start from. By default they start from `qpos0`."""
    reset_noise = 0.01
    """The half-width of the uniform noise that the default `reset` adds to `qpos` and `qvel`."""
    frame_skip = 1
    """The number of physics steps per environment step (the control decimation)."""
    episode_steps = 1000
    """The time limit, in environment steps, at which an episode is truncated."""
    free_axes: tuple[int, ...] = ()
    """Indices of `qpos` along which the task is translation invariant.

    They are zeroed before each step, so float32 stays precise however far the robot travels.
    An index is ignored if that could affect the model or a method's result.
    """
    levels: tuple[float, ...] = ()
    """If not empty, actions are discrete: action `k` sets every control to `levels[k]`."""
    settings: Mapping[str, Any] = {}
    """Default hyperparameters, such as `{"steps": "2M", "gamma": 0.995}`. Flags override them."""
    command_ranges: Mapping[str, tuple[float, float]] = {}
    """The name and (low, high) of each component of the command that `with_command` receives."""
    max_contacts = 64
    """The contact buffer capacity, as an average per environment. Only the Warp backend has this limit."""
    max_constraints = 256
    """The constraint row capacity of each environment. Only the Warp backend has this limit."""

    def spec(self) -> mujoco.MjSpec:
        """Return a new `MjSpec` of the unsimplified model. By default it is loaded from `model_file`."""
        return load_spec(find_model_file(self))

    def reset(self, key: jax.Array) -> Snapshot:
        """Sample an initial state with the PRNG `key`. The default is the keyframe plus `reset_noise`."""
        nq, nv = self.model.nq, self.model.nv
        noise = self.reset_noise * jax.random.uniform(key, (nq + nv,), minval=-1)
        return Snapshot(self.home.qpos + noise[:nq], self.home.qvel + noise[nq:])

    def restart(self, key: jax.Array, ended: Snapshot) -> Snapshot:
        """Sample the initial state after the final state `ended`, as in a curriculum. Training only."""
        return self.reset(key)

    def inputs(self, data: Data, memory: Memory, action: jax.Array) -> Named:
        """Return the inputs of a physics step, such as "ctrl" [nu]. `data` has only qpos, qvel, act, time."""
        return {"ctrl": action}

    @abc.abstractmethod
    def observe(self, data: Data, memory: Memory) -> Observation:
        """Return the policy's observation: a vector, or a dictionary of named groups of any shapes."""

    def observe_for_critic(self, data: Data, memory: Memory) -> Observation:
        """Return privileged observations, in either form of `observe`, that only the critics receive."""
        return jnp.zeros(0)

    @abc.abstractmethod
    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> Reward:
        """Return the reward for the step from `before` to `data`: a scalar, or named terms to sum and log."""

    def terminated(self, data: Data, memory: Memory) -> jax.Array:
        """Return a boolean scalar: whether the state is terminal. A timeout is not a termination."""
        return jnp.array(False)

    def measures(self, data: Data, memory: Memory) -> Named:
        """Return named scalar metrics. A number logs its episode mean, and a boolean its final value."""
        return {}

    def mirror(self, parts: Named) -> Named:
        """Reflect `parts` left to right, for symmetry augmentation. Unchanged parts may be omitted.

        `parts` holds the flattened groups of both observations, and "action".
        """
        return {}

    def guide(self, parts: Named) -> jax.Array | None:
        """Return a reference action [action_size] for behavior cloning, from both observations' `parts`."""
        return None

    def with_command(self, memory: Memory, command: jax.Array) -> Memory:
        """Return `memory` with its command replaced by a user's `command` [len(command_ranges)]."""
        return memory

    def first_memory(self, memory: Memory, data: Data) -> Memory:
        """Complete the `memory` from `reset` with values that depend on the initial physics state `data`."""
        return memory

    def next_memory(self, memory: Memory, data: Data, action: jax.Array) -> Memory:
        """Return the task state after a step, with the same structure, shapes and dtypes as `memory`."""
        return memory

    def simplify(self, spec: mujoco.MjSpec) -> str | None:
        """Modify `spec` in place for faster training. Return a description, or None if it is unchanged."""
        return None

    def control(self, action: jax.Array) -> jax.Array:
        """Convert the policy's action, an index if `levels` is set, to the `action` of the other methods."""
        size = len(self.action_bounds[0])
        return jnp.full(size, jnp.array(self.levels)[action]) if self.levels else action

    def sensor(self, data: Data, name: str) -> jax.Array:
        """Return the reading [sensor_dim] of the sensor `name`."""
        sensor = self.model.sensor(name)
        return data.sensordata[sensor.adr[0] : sensor.adr[0] + sensor.dim[0]]

    @functools.cached_property
    def model(self) -> mujoco.MjModel:
        """The compiled `spec`."""
        with filter_model_warnings():
            return self.spec().compile()

    @functools.cached_property
    def home(self) -> mujoco.MjData:
        """The `MjData` at `keyframe`, after `mj_forward`."""
        data = mujoco.MjData(self.model)
        if self.keyframe is not None:
            mujoco.mj_resetDataKeyframe(self.model, data, self.model.key(self.keyframe).id)
        mujoco.mj_forward(self.model, data)
        return data

    @property
    def dt(self) -> float:
        """The duration of one environment step, in seconds."""
        return self.model.opt.timestep * self.frame_skip

    @property
    def can_terminate(self) -> bool:
        return overrides_method(self, "terminated")

    @functools.cached_property
    def action_range(self) -> tuple[ArrayLike, ArrayLike]:
        """(low, high): scalars, or vectors [nu], of any length with custom `inputs`. Default: `ctrlrange`."""
        low, high = self.model.actuator_ctrlrange.astype(np.float32).T
        return low, high

    @property
    def action_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """`action_range` as two vectors [action_size]. Scalars are broadcast to all actuators."""
        low, high = (np.asarray(bound, np.float32) for bound in self.action_range)
        shape = np.broadcast_shapes(low.shape, high.shape) or self.model.nu
        return np.full(shape, low), np.full(shape, high)


class StepOutcomes(NamedTuple):
    """The outcome of one step in all environments. Every array has a leading axis of size `num_envs`."""

    done: jax.Array
    """Whether the episode terminated or reached the time limit, without divergence or staggering."""
    terminated: jax.Array
    snapshot: Snapshot
    """The state after the step. Where `done` is true, it is the episode's final state."""


class SharedStateTask(Task):
    """A task with checkpointed state that all environments share, such as a global curriculum's level."""

    @abc.abstractmethod
    def init_shared_state(self) -> SharedState:
        """Return the shared state at the start of a run."""

    @abc.abstractmethod
    def update_shared_state(self, shared_state: SharedState, outcomes: StepOutcomes) -> SharedState:
        """Return the shared state after any step, with the same structure, shapes and dtypes."""

    @abc.abstractmethod
    def apply_shared_state(self, shared_state: SharedState, key: jax.Array, snapshot: Snapshot) -> Snapshot:
        """Return one environment's initial state, given the `snapshot` from `reset` or `restart`."""

    def get_evaluation_shared_state(self) -> SharedState:
        """Return the constant shared state of evaluation episodes. The default is the initial one."""
        return self.init_shared_state()


def overrides_method(task: Task, method: str) -> bool:
    return getattr(type(task), method) is not getattr(Task, method)


def find_defining_class(task: Task, attribute: str) -> type:
    """Return the class that the task gets `attribute` from, or its own class if none defines it."""
    return next((cls for cls in type(task).__mro__ if attribute in vars(cls)), type(task))


def is_built_in_class(cls: type) -> bool:
    return cls.__module__.startswith("rwtq_envs.")


def is_inherited_from_built_in(task: Task, *attributes: str) -> bool:
    """Return whether neither a user's class nor the instance redefines any of `attributes`."""
    return all(
        is_built_in_class(cls := find_defining_class(task, name))
        and vars(task).get(name, default := getattr(cls, name)) == default
        for name in attributes
    )


def find_model_file(task: Task) -> Path:
    """Resolve `model_file` against the directory of the Python file that sets it."""
    return Path(inspect.getfile(find_defining_class(task, "model_file"))).parent / task.model_file


def load_spec(path: Path) -> mujoco.MjSpec:
    """Parse a model file. As in `MjModel.from_xml_path`, an XML file may have any extension."""
    if path.suffix != ".xml" and path.is_file():
        content = path.read_bytes()
        if content.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"<"):
            alias = f"{path}.xml"  # `MjSpec` selects its parser by the extension.
            return mujoco.MjSpec.from_file(alias, include={alias: content})
    return mujoco.MjSpec.from_file(str(path))
