"""Small tasks, settings and comparisons that many tests share."""

import functools
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

import rwtq_envs
from mjx_rwtq.compiler import kernel
from mjx_rwtq.compiler.codegen.cpu import CpuTarget
from mjx_rwtq.config import defaults
from mjx_rwtq.config.overrides import parse_settings
from mjx_rwtq.replay import Spaces
from mjx_rwtq.sim.backends import batching
from mjx_rwtq.sim.backends.mjx_engine import make_kernel_engine
from mjx_rwtq.sim.dynamics import Dynamics
from mjx_rwtq.sim.observations import ObservationGroup, ObservationSpec
from mjx_rwtq.storage.checkpoints import CheckpointStore
from mjx_rwtq.storage.metrics import read_rows
from mjx_rwtq.training import task_defaults
from mjx_rwtq.training.request import TrainRequest
from rwtq_envs.task import Snapshot, Task

COMMAND = [sys.executable, "-m", "mjx_rwtq"]
GYMNASIUM_TASKS = [task for task, entry in rwtq_envs.CATALOG.items() if entry.in_gymnasium]

# Its buffer wraps around, and its updates per iteration are not an integer.
SMALL = {
    "task": "InvertedPendulum-v5",
    "steps": 3200,
    "num_envs": 16,
    "buffer_size": 800,
    "warmup_steps": 160,
    "batch_size": 32,
    "update_ratio": 0.1875,
    "actor_layers": "16,16",
    "critic_layers": "16,16",
    "eval_every": 800,
    "eval_episodes": 2,
    "log_every": 400,
}
# Merged into `SMALL`, it balances the pole in few updates, each of which is slow between processes.
QUICK_TO_LEARN = {
    "steps": 25_600,
    "num_envs": 128,
    "buffer_size": 12_800,
    "batch_size": 128,
    "update_ratio": 1 / 64,
    "learning_rate": 0.02,
    "tau": 0.2,
    "eval_every": 5120,
    "log_every": 1280,
}


def format_flags(values):
    return [
        argument
        for name, value in values.items()
        for argument in ([f"--{name.replace('_', '-')}"] * (name != "task") + [str(value)])
    ]


def make_settings(task="InvertedPendulum-v5", device="cpu", **overrides):
    overrides = parse_settings({"task": task, **overrides})
    return defaults.resolve_new_settings(
        overrides, device, get_task_defaults(overrides["task"], device, overrides.get("algo"))
    )


@functools.cache
def get_task_defaults(task, device, algo=None):
    return (
        task_defaults.compute_task_defaults(rwtq_envs.load(task), device, algo)
        if task in rwtq_envs.CATALOG
        else {}
    )


def resolve_settings(overrides, run=None, config=None, init_from=None, device="cpu"):
    return (
        TrainRequest(overrides.get("algo"), run, config, init_from)
        .parse_flags(overrides)
        .resolve_settings(device)
    )


def make_spaces(observation_size=4, action_size=1, **fields):
    """Return the spaces of `SMALL`'s task, unless the arguments override them."""
    spec = ObservationSpec((ObservationGroup("observation", (observation_size,)),))
    return Spaces(spec, spec, spec, action_size, **fields)


def run_loop(loop, iteration_count):
    """Return the state of seed 0 after `iteration_count` iterations, computed by one program."""
    return jax.jit(lambda seed, count: loop.run_chunk(loop.init(seed), count))(0, iteration_count)


@functools.cache
def make_builtin_backend(task):
    return make_task_backend(rwtq_envs.load(task))


def make_task_backend(task):
    return batching.make_fused_backend(Dynamics(task, engine=make_kernel_engine), "cpu")


class SingleLaneTarget(CpuTarget):
    """Runs on the CPU exactly the code that a GPU's thread gets."""

    def __init__(self, single_threaded):
        super().__init__(single_threaded)
        self.group_size, self.identity = 1, f"{self.identity} one lane"


def patch_lanes(lanes):
    return mock.patch.object(kernel, "CpuTarget", {"one": SingleLaneTarget, "all": CpuTarget}[lanes])


class Slider(Task):
    """A mass on a rail. It observes the steps of its episode, and earns 1 for each."""

    episode_steps = 3
    option = ""
    geoms = '<geom size=".1"/>'
    actuator = '<motor name="push" joint="rail" ctrlrange="-1 1"/>'

    def spec(self):
        return mujoco.MjSpec.from_string(
            f'<mujoco>{self.option}<worldbody><body><joint name="rail" type="slide" axis="1 0 0"/>'
            f"{self.geoms}</body></worldbody><actuator>{self.actuator}</actuator></mujoco>"
        )

    def reset(self, key):
        return Snapshot(jax.random.uniform(key, (1,)), jnp.zeros(1), memory=jnp.int32(0))

    def next_memory(self, memory, data, action):
        return memory + 1

    def observe(self, data, memory):
        return jnp.array([memory], jnp.float32)

    def reward(self, before, data, action):
        return jnp.float32(1)


@functools.cache
def get_slider_backend():
    return make_task_backend(Slider())


CART_XML = """
<mujoco>
  <option timestep="0.01"/>
  <worldbody>
    <body><joint name="rail" type="slide" axis="1 0 0" damping="2"/><geom size=".1" mass="1"/></body>
  </worldbody>
  <actuator><motor name="push" joint="rail" gear="10" ctrlrange="-1 1"/></actuator>
  <sensor><jointvel name="speed" joint="rail"/></sensor>
  <keyframe><key name="parked" qpos="0.25"/></keyframe>
</mujoco>
"""
CART_PY = """\
import jax
import jax.numpy as jnp
import numpy as np

from rwtq_envs.task import Task


class Cart(Task):
    model_file = "cart.xml"
    keyframe = "parked"
    frame_skip = 5
    episode_steps = 30

    def reset(self, key):
        start_key, goal_key, mass_key = jax.random.split(key, 3)
        load = jax.random.uniform(mass_key, minval=0.5, maxval=2)
        memory = {"goal": jax.random.uniform(goal_key, minval=-1), "load": load}
        masses = {"body_mass": load * self.model.body_mass}
        return super().reset(start_key)._replace(memory=memory, parameters=masses)

    def observe(self, data, memory):
        return jnp.concatenate([data.qpos - memory["goal"], self.sensor(data, "speed")])

    def observe_for_critic(self, data, memory):
        return memory["load"][None]

    def reward(self, before, data, action):
        return {"miss": -abs(data.qpos[0] - before.memory["goal"]), "effort": -0.01 * action[0] ** 2}
"""


def write_cart(directory, *edits):
    """Write a user's task, applying each (old, new) edit to the file that has `old`. Return its name."""
    texts = {"cart.py": CART_PY, "cart.xml": CART_XML}
    for old, new in edits:
        (name,) = [name for name, text in texts.items() if old in text]
        texts[name] = texts[name].replace(old, new)
    directory.mkdir(exist_ok=True, parents=True)
    for name, text in texts.items():
        (directory / name).write_text(text)
    return f"{directory / 'cart.py'}:Cart"


def read_checkpoint_arrays(run):
    checkpoint = CheckpointStore(run / "checkpoints").load_latest()
    return {
        (group, name): array for group, arrays in checkpoint.groups.items() for name, array in arrays.items()
    }


def read_untimed_rows(run):
    return [row | {"train_seconds": None} for row in read_rows(run / "metrics.jsonl")]


def assert_same_state(run, other):
    arrays, others = read_checkpoint_arrays(run), read_checkpoint_arrays(other)
    assert arrays.keys() == others.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(array, others[name], err_msg=str(name), strict=True)
