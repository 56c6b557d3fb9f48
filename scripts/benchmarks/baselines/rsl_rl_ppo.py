"""rsl_rl's PPO on `mujoco.batch`, with the same task and training model. Its time excludes evaluation."""

import itertools
from typing import Any

import jax
import numpy as np
import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import rwtq_envs
from benchmarks.baselines.evaluators import TrackingEvaluator
from mjx_rwtq.runtime import machine
from mjx_rwtq.sim.backends import batching, selection
from mjx_rwtq.sim.wrappers.jax_env import JaxEnv

# Close to Isaac Lab's settings for Go1 on flat ground, but with normalized observations and 1/8 of the
# environments: more are no faster on a CPU, and fewer give more updates. Both trainers use the task's gamma.
# Symmetry augmentation is off, because it would double the cost of an update.
_NUM_ENVS, _ROLLOUT_STEPS, _ACTION_SCALE = 512, 24, 0.25
_NETWORK = {"class_name": "MLPModel", "hidden_dims": [128] * 3, "obs_normalization": True}
_EVAL_INTERVAL = 40  # In PPO iterations.


class RslTaskEnv(VecEnv):
    device, cfg = "cpu", {}

    def __init__(self, name: str, seed: int) -> None:
        self.task: Any = rwtq_envs.load(name)
        self._env = JaxEnv(
            batching.make_mujoco_backend(selection.make_dynamics(self.task, "mujoco", True)), _NUM_ENVS
        )
        self._state = _stagger_episodes(self._env.reset(jax.random.key(seed)))
        self.num_envs, self.num_actions = _NUM_ENVS, self._env.action_size
        self.max_episode_length = self.task.episode_steps

    def get_observations(self) -> TensorDict:
        groups = {"policy": self._state.obs, "privileged": self._state.info["critic_obs"]}
        return TensorDict(jax.tree.map(_to_tensor, groups), [_NUM_ENVS])

    def step(self, actions: torch.Tensor) -> tuple[TensorDict, torch.Tensor, torch.Tensor, dict[str, Any]]:
        self._state = state = self._env.step(self._state, self.to_joint_targets(actions))
        extras = {"time_outs": _to_tensor(state.info["truncation"])}
        reward = _to_tensor(state.reward) * self.task.dt
        return self.get_observations(), reward, _to_tensor(state.done), extras

    def to_joint_targets(self, actions: torch.Tensor) -> np.ndarray:
        return np.clip(self.task.pose + _ACTION_SCALE * actions.numpy(), *self.task.action_bounds)


def _stagger_episodes(state: Any) -> Any:
    autoreset = state.pipeline_state
    steps_left = 1 + autoreset.env_state.steps_left * np.arange(_NUM_ENVS, dtype=np.int32) // _NUM_ENVS
    return state.replace(
        pipeline_state=autoreset._replace(env_state=autoreset.env_state._replace(steps_left=steps_left))
    )


def _to_tensor(array: jax.Array) -> torch.Tensor:
    return torch.from_numpy(np.array(array))


def main() -> None:
    evaluator = TrackingEvaluator()
    torch.manual_seed(evaluator.seed)
    torch.set_num_threads(machine.get_core_count())
    env = RslTaskEnv(evaluator.task, evaluator.seed)
    settings = {
        "num_steps_per_env": _ROLLOUT_STEPS,
        "obs_groups": {"actor": ["policy"], "critic": ["policy", "privileged"]},
        "algorithm": {"class_name": "PPO", "gamma": env.task.settings["gamma"]},
        "actor": _NETWORK | {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}},
        "critic": dict(_NETWORK),
    }
    runner = OnPolicyRunner(env, settings)

    def policy(observations: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            inputs = TensorDict({"policy": torch.from_numpy(observations)}, [len(observations)])
            return env.to_joint_targets(actor(inputs))

    for evaluation_count in itertools.count(1):
        runner.learn(_EVAL_INTERVAL)
        actor = runner.get_inference_policy()
        evaluator.evaluate_policy(evaluation_count * _EVAL_INTERVAL * _ROLLOUT_STEPS * _NUM_ENVS, policy)


if __name__ == "__main__":
    main()
