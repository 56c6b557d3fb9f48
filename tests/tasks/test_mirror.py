"""A task's `mirror` is tested against its dynamics and its reward."""

import jax
import jax.numpy as jnp
import mujoco
import pytest

import mjx_rwtq
from mjx_rwtq import InputError
from mjx_rwtq.sim.validation.dry_run import validate_task
from rwtq_envs.task import Snapshot, Task
from support import SMALL

MODEL = """
<mujoco><option timestep="0.01" gravity="{gravity} 0 -9.8"/>
  <worldbody>
    <body><joint name="rail" type="slide" axis="1 0 0" damping="1"/><geom size=".1" mass="1"/></body>
  </worldbody>
  <actuator><motor joint="rail" gear="4" ctrlrange="-1 1"/></actuator>
</mujoco>
"""


class GoalCart(Task):
    frame_skip, episode_steps = 5, 100
    mirrored_parts = "position", "velocity", "goal", "action"
    start_range = goal_range = -1, 1
    noise = gravity = 0.0

    def spec(self):
        return mujoco.MjSpec.from_string(MODEL.format(gravity=self.gravity))

    def reset(self, key):
        keys = jax.random.split(key, 4)
        position = jax.random.uniform(keys[0], (1,), float, *self.start_range)
        memory = {"goal": jax.random.uniform(keys[1], (), float, *self.goal_range), "key": keys[2]}
        masses = self.model.body_mass * jax.random.uniform(keys[3], minval=0.7, maxval=1.3)
        return Snapshot(position, jnp.zeros(1), memory, {"body_mass": masses})

    def next_memory(self, memory, data, action):
        return memory | {"key": jax.random.fold_in(memory["key"], 0)}

    def observe(self, data, memory):
        noise = self.noise * jax.random.normal(memory["key"], (2,))
        return {"position": data.qpos + noise[0], "velocity": data.qvel + noise[1], "goal": memory["goal"]}

    def reward(self, before, data, action):
        return -abs(data.qpos[0] - before.memory["goal"])

    def mirror(self, parts):
        return {name: -parts[name] for name in self.mirrored_parts}


def check_mirror(members):
    validate_task(type("Variant", (GoalCart,), members)())


def compute_sparse_reward(self, before, data, action):
    return abs(data.qpos[0] - before.memory["goal"]) < 0.1


def compute_swapping_terms(self, before, data, action):
    return {"left": jnp.minimum(data.qvel[0], 0), "right": -jnp.maximum(data.qvel[0], 0)}


SYMMETRIC = {
    "noisy": {"noise": 0.05},
    "one-sided initial states": {
        "start_range": (0.5, 1),
        "goal_range": (-0.2, 1),
        "reward": compute_sparse_reward,
    },
    "swapping terms": {"reward": compute_swapping_terms},
    "nearly symmetric": {"gravity": 0.2},
}
ASYMMETRIC = {
    "action": (
        {"mirrored_parts": ("position", "velocity", "goal"), "start_range": (1, 1.1)},
        r"velocity\[0\]",
    ),
    "velocity": ({"mirrored_parts": ("position", "goal", "action"), "noise": 0.05}, r"velocity\[0\]"),
    "goal": ({"mirrored_parts": ("position", "velocity", "action")}, "the reward"),
    "slope": ({"gravity": 2}, r"velocity\[0\]"),
    "reward": ({"reward": lambda self, before, data, action: data.qvel[0]}, "the reward"),
    "termination": ({"terminated": lambda self, data, memory: data.qvel[0] > 0.3}, "the termination"),
    "range": ({"action_range": (0, 1)}, r"action\[0\] outside action_range"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", SYMMETRIC)
def test_mirror_check_accepts_symmetric_task(case):
    check_mirror(SYMMETRIC[case])


@pytest.mark.parametrize("case", ASYMMETRIC)
def test_mirror_check_rejects_wrong_mirror(case):
    members, message = ASYMMETRIC[case]
    with pytest.raises(InputError, match=f"Variant.mirror at test_mirror.py line .*{message}"):
        check_mirror(members)


def test_train_rejects_wrong_mirror_before_creating_run(tmp_path):
    class WrongCart(GoalCart):
        mirrored_parts = "velocity", "goal", "action"

    with pytest.raises(InputError, match=r"not a symmetry.*position\[0\]"):
        mjx_rwtq.train(**SMALL | {"task": WrongCart, "physics": "mujoco"}, run=tmp_path / "run")
    assert not (tmp_path / "run").exists()
