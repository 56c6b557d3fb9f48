"""Default hyperparameters of the `fast` and `paper` presets. docs/hyperparameters.md gives the rationale."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import rwtq_envs
from mjx_rwtq.config.identifiers import Algorithm, parse_algorithm, strip_version
from mjx_rwtq.config.settings import FIELDS, Settings, create_settings, is_used
from mjx_rwtq.config.validation import check_action_type

Values = Mapping[str, Any]

_GUIDANCE = 0.04
_FAST = {
    "steps": 10_000_000,
    "simplified_physics": True,
    "stagger_episodes": True,
    "compact_replay": True,
    "normalize_observations": True,
    "normalize_rewards": True,
    "rms_norm": True,
    "precision": "bfloat16",
    "learning_rate": 2e-3,
    "halving_updates": 50_000,
    "average_over": 0.04,
    "beta2": 0.95,
    "weight_decay": 0.03,
    "tau": 0.05,
    "policy_delay": 2,
    "bins": 32,
    "guidance": _GUIDANCE,
    # The SAC family.
    "value_network": False,
    "alpha": 0.03,
    "learn_alpha": True,
    "centre_entropy": True,
    # TD3 and DDPG.
    "exploration_noise": 0.2,
    "target_noise": 0.1,
    # PPO.
    "rollout_steps": 32,
    "epochs": 4,
    "initial_std": 0.5,
    # DQN.
    "target_every": 100,
    "epsilon": 0.05,
    "epsilon_steps": 100_000,
}
# N-step returns become off-policy as the policy changes, so recent transitions are sampled more often.
_MULTI_STEP = {"recency": 3.0, "buffer_size": 2_000_000, "warmup_steps": 10_000}
# One-step returns stay valid off-policy, and few or only recent transitions would lock in an early gait.
_ONE_STEP = {"recency": 1.0, "buffer_size": 500_000, "warmup_steps": 50_000}
# A reference action reduces the need for large, temporally correlated exploration noise.
_GUIDED = {"longest_hold": 1, "target_entropy_per_dim": -0.8}
# At full `guidance` the reference action also allows a short warm-up and a high learning rate.
_FULLY_GUIDED = {"n_step": 2, "warmup_steps": 2_000, "learning_rate": 3e-3}
# Under full penalties, exploration costs more than a first gait earns, so the robot learns to stand still.
_MANY_PENALTIES = {
    "penalty_ramp": 5_000_000,
    "gamma": 0.97,
    "longest_hold": 1,
    "action_gain": 5,
    "alpha": 0.003,
}
_CPU_SIZES = {
    "num_envs": 128,
    "batch_size": 256,
    "update_ratio": 1 / 64,
    "actor_layers": (128, 128),
    "critic_layers": (128, 128),
}
_GPU_SIZES = {"num_envs": 1024, "batch_size": 1024, "update_ratio": 1 / 128}
# The model-based family. An update is a batch of imagined rollouts, so it needs few of them.
_MODEL_BASED = {
    "gamma": 0.98,
    "learning_rate": 0.03,
    "halving_updates": 200,
    "weight_decay": 0.05,
    "average_over": 0.06,
    "recency": 2.5,
    "longest_hold": 1,
}
_MODEL_BASED_CPU_SIZES = {
    "steps": 1_500_000,
    "num_envs": 128,
    "batch_size": 128,
    "update_ratio": 1 / 512,
    "buffer_size": 32_768,
    "warmup_steps": 4_096,
    "actor_layers": (128, 128),
    "critic_layers": (128, 64),
}
_MODEL_BASED_GPU_SIZES = {
    "steps": 6_000_000,
    "num_envs": 2048,
    "batch_size": 1024,
    "update_ratio": 1 / 2048,
    "buffer_size": 262_144,
    "warmup_steps": 65_536,
    "actor_layers": (256, 256),
    "critic_layers": (256, 128),
    "model_layers": (512, 512),
    "model_batch_size": 1024,
}
_EVALUATION_COUNT, _LOG_ROW_COUNT = 20, 200  # In a task's default number of steps.

# The paper's hyperparameters for the SAC family, and the original authors' for the other algorithms.
# Each entry applies to a task, an algorithm or a family. Later entries take precedence.
_PAPER: list[tuple[str, dict[str, Any]]] = [
    ("Walker2d", {"steps": 4_000_000}),
    ("Humanoid", {"steps": 10_000_000, "alpha": 0.05, "eval_every": 50_000}),
    ("InvertedPendulum", {"steps": 100_000, "eval_every": 5_000}),
    ("InvertedPendulumDiscrete", {"steps": 100_000, "eval_every": 5_000}),
    (
        "td3-family",
        {"actor_layers": (400, 300), "critic_layers": (400, 300), "learning_rate": 1e-3, "batch_size": 100},
    ),
    (
        "ddpg",
        {
            "batch_size": 64,
            "actor_speed": 0.1,
            "critic_l2": 1e-2,
            "tau": 0.001,
            # Matches the variance and autocorrelation of Ornstein-Uhlenbeck noise (theta 0.15, sigma 0.2).
            "exploration_noise": 0.38,
            "noise_hold": 0.85,
        },
    ),
    (
        "ppo-family",
        {
            "actor_layers": (64, 64),
            "critic_layers": (64, 64),
            "activation": "tanh",
            "batch_size": 64,
            "normalize_observations": True,
            "normalize_rewards": True,
        },
    ),
    (
        "dqn-family",
        {
            "steps": 1_000_000,
            "eval_every": 20_000,
            "batch_size": 32,
            "learning_rate": 2.5e-4,
            "update_ratio": 0.25,
            "warmup_steps": 50_000,
        },
    ),
]


class TaskTraits(NamedTuple):
    """The properties of a task from which its default hyperparameters are derived."""

    dt: float = 0.02
    episode_steps: int = 1000
    action_size: int = 6
    can_terminate: bool = False
    has_guide: bool = False
    guidance: float = _GUIDANCE
    has_many_penalties: bool = False


def derive_defaults(task: TaskTraits, device: str, algo: Algorithm = Settings.algo) -> dict[str, Any]:
    if algo.is_model_based:
        return _MODEL_BASED | (_MODEL_BASED_CPU_SIZES if device == "cpu" else _MODEL_BASED_GPU_SIZES)
    # Long horizons, long n-step returns and correlated noise help to find delayed rewards.
    # If noise causes terminations, they favor standing still.
    if task.can_terminate:
        horizon, n_step, noise_repeat = 100.0, 3, 4
    else:
        horizon = min(max(2 / task.dt, 100), 200)
        n_step = min(max(int(round(0.08 / task.dt, 3)), 1), 8)
        noise_repeat = min(n_step**2, 32)
    horizon = min(horizon, max(task.episode_steps / 5, 20))
    # With more action dimensions, the actor can exploit more of the critics' errors.
    action_dim_scale = 6 / max(task.action_size, 6)
    guided = {}
    if task.has_guide:
        guided = _GUIDED | (_FULLY_GUIDED if task.guidance >= _GUIDANCE else {})
    is_multi_step = guided.get("n_step", n_step) > 1
    values = {
        "gamma": round(1 - 1 / horizon, 4),
        "n_step": n_step,
        "longest_hold": noise_repeat,
        "actor_speed": max(round(action_dim_scale, 2), 0.01),
        "target_entropy_per_dim": round(-action_dim_scale / 2, 2),
        **(_MULTI_STEP if is_multi_step else _ONE_STEP),
        **guided,
        **(_MANY_PENALTIES if task.has_many_penalties else {}),
    }
    if device != "cpu" and not is_multi_step:  # With fewer updates the policy keeps its first, slow gait.
        values["update_ratio"] = 1 / 32
    if device == "cpu" and task.can_terminate:  # Terminations give enough signal for a smaller batch.
        values["batch_size"] = 128
    return values


def resolve_new_settings(overrides: Values, device: str, task_defaults: Mapping[str, Any] = {}) -> Settings:
    """Return the settings of a new run, from `overrides` that `parse_settings` has validated."""
    task_defaults = {} if overrides.get("preset") == "paper" else task_defaults
    values = fill_defaults(overrides, device, task_defaults)
    settings = create_settings(values, task_defaults, "cpu" if device == "cpu" else "gpu")
    if settings.task in rwtq_envs.CATALOG:  # Other tasks are checked once they are loaded.
        check_action_type(settings, bool(rwtq_envs.CATALOG[settings.task].levels))
    return settings


def _get_fast_preset(device: str, algo: Algorithm, task_defaults: Values) -> dict[str, Any]:
    sizes: Values = _CPU_SIZES if device == "cpu" else _GPU_SIZES
    values = {**_FAST, **sizes, **derive_defaults(TaskTraits(), device, algo), **task_defaults}
    steps = values["steps"]
    return {"eval_every": -(-steps // _EVALUATION_COUNT), "log_every": -(-steps // _LOG_ROW_COUNT)} | values


def _get_paper_preset(task: str, algo: Algorithm) -> dict[str, Any]:
    tags = {strip_version(task) if task in rwtq_envs.CATALOG else "", algo, f"{algo.family}-family"}
    return {name: value for tag, layer in _PAPER if tag in tags for name, value in layer.items()}


def fill_defaults(overrides: Values, device: str, task_defaults: Values) -> dict[str, Any]:
    """Complete `overrides` with the defaults for its task, algo and preset, on platform `device`."""
    algo = parse_algorithm("algo", {"algo": Settings.algo, **task_defaults, **overrides}["algo"])
    if overrides.get("preset") == "paper" and not algo.is_model_based:  # The paper has no model.
        preset, task_defaults = _get_paper_preset(overrides["task"], algo), {}
    else:
        preset = _get_fast_preset(device, algo, task_defaults)
    # A custom setting may share its name with another family's setting, which the preset or the task sets.
    algo_defaults = {name: field.default for name, field in algo.fields.items()} | dict(algo.defaults)
    defaults = {name: field.default for name, field in FIELDS.items()} | preset | algo_defaults
    explicit = {**task_defaults, **algo_defaults, **overrides, "algo": algo}
    values = defaults | explicit

    if "decay_steps" not in explicit:
        # A short run uses the default schedule, so that extending it equals an uninterrupted run.
        values["decay_steps"] = max(defaults["steps"], values["steps"])
    if any(layer.get("max_seconds") and "steps" not in layer for layer in (overrides, explicit)):
        values["steps"] = None
    has_v_network = values["value_network"] and is_used("value_network", algo)
    if "bins" not in explicit and (has_v_network or not values["normalize_rewards"]):
        values["bins"] = 1  # A distributional critic supports neither.
    return values
