"""The batched simulation behind Stable-Baselines3's `VecEnv` interface."""

import itertools
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv

from mjx_rwtq.errors import InputError
from mjx_rwtq.sim.wrappers.vector_env import MjxVectorEnv


class Sb3VecEnv(VecEnv):
    """Adapts `envs`, which must use `SameStep` autoreset. Its environments share their attributes."""

    def __init__(self, envs: MjxVectorEnv) -> None:
        self.envs = envs
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata["render_fps"] = envs.metadata.get("render_fps")

    def reset(self) -> np.ndarray:
        observations, info = self.envs.reset(seed=self._seeds)
        self.reset_infos = _unbatch_info(info, np.arange(self.num_envs))
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        observations, rewards, terminated, truncated, info = self.envs.step(self._actions)
        final_observations, final_infos = info.pop("final_obs", ()), info.pop("final_info", {})
        infos, dones = _unbatch_info(info, np.arange(self.num_envs)), terminated | truncated
        ended = np.flatnonzero(dones)
        for index, final_info in zip(ended.tolist(), _unbatch_info(final_infos, ended), strict=True):
            final_info["terminal_observation"] = final_observations[index]
            self.reset_infos[index], infos[index] = infos[index], final_info
        for env_info, is_timeout in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            env_info["TimeLimit.truncated"] = is_timeout
        return observations, rewards, dones, infos

    def get_images(self) -> list[Any]:
        return list(self.envs.render() or [None] * self.num_envs)

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        name = f"single_{attr_name}" if attr_name in ("observation_space", "action_space") else attr_name
        return [getattr(self.envs, name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise InputError(f"the task is compiled, so {attr_name} cannot be set; pass an option to make_sb3")

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        raise AttributeError(f"the environments are one batch, with no individual {method_name}; use .envs")

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


def _unbatch_info(info: dict[str, Any], indices: np.ndarray) -> list[dict[str, Any]]:
    """Convert Gymnasium's dictionary of arrays and masks to one dictionary for each of `indices`."""
    rows: list[dict[str, Any]] = [{} for _ in range(len(indices))]
    for name in (name for name in info if not name.startswith("_")):
        values, mask = info[name][indices], info[f"_{name}"][indices].tolist()
        pairs = zip(rows, values.tolist() if values.ndim == 1 else values, strict=True)
        for row, value in itertools.compress(pairs, mask):
            row[name] = value
    return rows
