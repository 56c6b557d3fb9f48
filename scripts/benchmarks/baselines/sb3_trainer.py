"""Train Stable-Baselines3 or SBX with a run's config and write the mean return: CONFIG.toml RESULT.json.

`peers.py` runs this file with the interpreter given by --peer-python.
"""

import json
import sys
import tomllib
from pathlib import Path
from typing import Any

import numpy as np
import sbx
import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize


def build_model(config: dict[str, Any]) -> Any:
    env = make_vec_env(config["task"], seed=config["seed"])
    options = {name: config[name] for name in ("learning_rate", "batch_size", "gamma", "seed")}
    options["policy_kwargs"] = {"net_arch": config["actor_layers"]}
    if config["algo"] == "ppo":
        return stable_baselines3.PPO(
            "MlpPolicy",
            VecNormalize(env, gamma=config["gamma"]),
            n_steps=config["rollout_steps"],
            n_epochs=config["epochs"],
            gae_lambda=config["gae_lambda"],
            clip_range=config["clip_range"],
            max_grad_norm=config["max_gradient_norm"],
            **options,
        )
    options |= {
        "buffer_size": config["buffer_size"],
        "tau": config["tau"],
        "learning_starts": config["warmup_steps"],
    }
    if config["algo"] == "sac":
        return sbx.SAC("MlpPolicy", env, ent_coef=config["alpha"], **options)
    ones = np.ones(env.action_space.shape)
    return sbx.TD3(
        "MlpPolicy",
        env,
        action_noise=NormalActionNoise(0 * ones, config["exploration_noise"] * ones),
        policy_delay=config["policy_delay"],
        target_policy_noise=config["target_noise"],
        target_noise_clip=config["target_noise_clip"],
        **options,
    )


def main() -> None:
    torch.set_num_threads(1)  # The networks are too small to benefit from more threads.
    config = tomllib.loads(Path(sys.argv[1]).read_text())
    model = build_model(config).learn(config["steps"])
    env = model.get_env()
    env.training = False  # Freezes PPO's running statistics.
    mean, _ = evaluate_policy(model, env, n_eval_episodes=config["eval_episodes"])
    library = sys.modules[type(model).__module__.partition(".")[0]]
    result = {"trainer": f"{library.__name__} {library.__version__}", "mean_return": float(mean)}
    Path(sys.argv[2]).write_text(json.dumps(result))


if __name__ == "__main__":
    main()
