"""Train on transformed rewards and evaluate on the plain reward; then train on tasks with rare payouts."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

import mjx_rwtq
from benchmarks.common import map_on_cores, print_table, run_cli
from rwtq_envs.task import Data, Memory, Snapshot, Task

_MODEL = """
<mujoco><option timestep="0.01"/><worldbody>
  <body><joint name="rail" type="slide" axis="1 0 0" damping="1" range="-2 2"/>
    <geom size=".1" mass="1"/></body>
</worldbody><actuator><motor joint="rail" gear="4" ctrlrange="-1 1"/></actuator></mujoco>
"""
# Functions of the plain reward, the position and a uniform random number.
REWARD_FORMS = {
    "plain": lambda reward, x, uniform: reward,
    "times 1e-6": lambda reward, x, uniform: 1e-6 * reward,
    "times 1e6": lambda reward, x, uniform: 1e6 * reward,
    "plus 1000": lambda reward, x, uniform: reward + 1000,
    "all negative": lambda reward, x, uniform: reward - 2,
    "sparse": lambda reward, x, uniform: 1.0 * (reward > 0.9),
    "-100 in a corner": lambda reward, x, uniform: reward - 100 * (x < -1.5),
    "-10000 in a corner": lambda reward, x, uniform: reward - 10_000 * (x < -1.5),
    "10000 once in 100000 steps": lambda reward, x, uniform: reward + 10_000 * (uniform < 1e-5),
    "10000 once in 10000 steps": lambda reward, x, uniform: reward + 10_000 * (uniform < 1e-4),
}
# The reward for each unit of risk, and the payout of the rare event.
GAMBLES = {
    "penalty of 2000": (1, -2000),
    "penalty of 2000 times 1e-6": (1e-6, -2e-3),
    "penalty of 50": (1, -50),
    "gain of 2000": (-1, 2000),
}
EVENT_PROBABILITY = 0.003  # Per step, at a risk of 1.


class Slider(Task):
    """Rewards proximity to a goal position with up to 1 per step."""

    frame_skip, episode_steps = 2, 100

    def __init__(self, form: str = "plain") -> None:
        self._form = REWARD_FORMS[form]

    def spec(self) -> mujoco.MjSpec:
        return mujoco.MjSpec.from_string(_MODEL)

    def reset(self, key: jax.Array) -> Snapshot:
        start, goal = jax.random.uniform(key, (2, 1), minval=-1)
        return Snapshot(start, jnp.zeros(1), {"goal": goal, "key": key})

    def next_memory(self, memory: Memory, data: Data, action: jax.Array) -> Memory:
        return memory | {"key": jax.random.fold_in(memory["key"], 0)}

    def observe(self, data: Data, memory: Memory) -> jax.Array:
        return jnp.concatenate([data.qpos, data.qvel, memory["goal"]])

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        proximity = jnp.exp(-4 * abs(data.qpos - before.memory["goal"]))[0]
        return self._form(proximity, data.qpos[0], jax.random.uniform(before.memory["key"]))


class Gamble(Slider):
    """The action is a risk from 0 to 1, which scales a reward and the probability of a terminal payout."""

    episode_steps = 1000
    action_range = 0, 1

    def __init__(self, form: str = "penalty of 2000") -> None:
        self._risk_reward, self._payout = GAMBLES[form]

    def reset(self, key: jax.Array) -> Snapshot:
        start = super().reset(key)
        return start._replace(memory=start.memory | {"has_event": False})

    def next_memory(self, memory: Memory, data: Data, action: jax.Array) -> Memory:
        return super().next_memory(memory, data, action) | {"has_event": _sample_event(memory, action)}

    def reward(self, before: Snapshot, data: Data, action: jax.Array) -> jax.Array:
        return self._risk_reward * action[0] + self._payout * _sample_event(before.memory, action)

    def terminated(self, data: Data, memory: Memory) -> jax.Array:
        return memory["has_event"]


def _sample_event(memory: Memory, action: jax.Array) -> jax.Array:
    return jax.random.uniform(memory["key"]) < EVENT_PROBABILITY * action[0]


def measure_risk(policy: Any, envs: Any) -> float:
    """Return the policy's mean action over the first 300 steps."""
    observation, actions = envs.reset(seed=0)[0], []
    for _ in range(300):
        actions.append(policy(np.asarray(observation)))
        observation, *_ = envs.step(actions[-1])
    return float(np.mean(actions))


def measure_plain_return(policy: Any, envs: Any) -> float:
    observation, total = envs.reset(seed=0)[0], 0.0
    for _ in range(Slider.episode_steps):
        observation, reward, *_ = envs.step(policy(np.asarray(observation)))
        total += float(reward.mean())
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", default="300k")
    options = parser.parse_args()

    def train_policies(form: str, taskset_prefix: list[str]) -> list[Any]:
        with tempfile.TemporaryDirectory() as run:
            settings = "--seeds", options.seeds, "--steps", options.steps, "--option", f"form={form}"
            task = "Gamble" if form in GAMBLES else "Slider"
            run_cli("train", f"{__file__}:{task}", "--run", run, "--quiet", *settings, prefix=taskset_prefix)
            return [mjx_rwtq.load_policy(path) for path in sorted(Path(run).rglob("last.npz"))]

    policies, envs = map_on_cores(train_policies, REWARD_FORMS), mjx_rwtq.make_vec(Slider, 1024)
    print_table(
        {
            "reward": form,
            "per seed": ", ".join(f"{measure_plain_return(policy, envs):.1f}" for policy in seed_policies),
        }
        for form, seed_policies in zip(REWARD_FORMS, policies, strict=True)
    )
    policies, envs = map_on_cores(train_policies, GAMBLES), mjx_rwtq.make_vec(Gamble, 1024)
    print_table(
        {
            "gamble": form,
            "optimal risk": int(risk_reward + EVENT_PROBABILITY * payout > 0),
            "per seed": ", ".join(f"{measure_risk(policy, envs):.2f}" for policy in seed_policies),
        }
        for (form, (risk_reward, payout)), seed_policies in zip(GAMBLES.items(), policies, strict=True)
    )


if __name__ == "__main__":
    main()
