"""Checks of resolved settings against their task, and the conditions under which a setting is unused."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mjx_rwtq.config.settings import NETWORKS, Settings, get_group_names
from mjx_rwtq.config.settings.families import DQN, SAC, TD3
from mjx_rwtq.errors import InputError

# Only an agent reads these, so they have no effect on a user's algorithm that does not.
AGENT_SETTINGS = get_group_names(NETWORKS, SAC, TD3, DQN) - {"actor_groups", "critic_groups"} | {
    *("learning_rate", "halving_updates", "decay_to", "decay_steps", "beta2", "weight_decay"),
    *("critics", "reducer", "rho", "rho_per", "critic_l2", "tau", "actor_speed", "action_gain", "guidance"),
    *("terminal_weight", "value_lambda", "action_noise", "surrogate_width", "exp_tail", "model_layers"),
    *("gae_lambda", "clip_range", "max_gradient_norm", "initial_std"),
}


class RunContext(NamedTuple):
    task_overrides: Callable[[str], bool]  # Whether the task defines the method with this name.
    has_initial_weights: bool


class _Condition(NamedTuple):
    names: tuple[str, ...]
    is_unused: Callable[[Any, RunContext], object]  # Receives the settings of a family that has `names`.
    reason: str  # A format string, with the settings as fields.


# A value that turns a feature off is valid where the feature is absent.
_CONDITIONS = [
    _Condition(("reducer", "rho", "rho_per"), lambda s, _: s.critics == 1, "critics is 1"),
    _Condition(("rho",), lambda s, _: s.reducer != "fixed", "reducer is {reducer}, not fixed"),
    _Condition(
        ("rho_per",), lambda s, _: s.reducer != "random-weighted", "reducer is {reducer}, not random-weighted"
    ),
    _Condition(("decay_steps",), lambda s, _: s.decay_to == 1, "decay_to is 1"),
    _Condition(
        ("target_entropy_per_dim",),
        lambda s, _: not (s.learn_alpha or s.centre_entropy),
        "learn_alpha and centre_entropy are false",
    ),
    _Condition(("target_noise_clip",), lambda s, _: s.target_noise == 0, "target_noise is 0"),
    _Condition(
        ("target_noise",), lambda s, _: s.target_noise and not s.target_noise_clip, "target_noise_clip is 0"
    ),
    _Condition(("actor_layers",), lambda s, _: s.family == "dqn", "DQN has no actor"),
    _Condition(("critic_groups",), lambda s, _: s.family == "dqn", "DQN's critics receive the actor_groups"),
    _Condition(("epsilon_steps",), lambda s, _: s.epsilon == 1, "epsilon is 1"),
    _Condition(
        ("longest_hold",),
        lambda s, _: s.longest_hold > 1 and s.num_envs == 1 and not s.noise_hold,
        "num_envs is 1 (noise_hold applies to a single environment)",
    ),
    _Condition(
        ("guidance",), lambda s, run: s.guidance and not run.task_overrides("guide"), "{task} has no guide"
    ),
    _Condition(
        ("simplified_physics",),
        lambda s, run: s.simplified_physics and not run.task_overrides("simplify"),
        "{task} has no simplified model",
    ),
    _Condition(
        ("initial_std",), lambda _, run: run.has_initial_weights, "the weights of init_from include it"
    ),
]


def explain_unused(name: str, settings: Settings, context: RunContext) -> str:
    """Return the reason why the setting `name` has no effect, or an empty string if it has one."""
    for condition in _CONDITIONS:
        if name in condition.names and condition.is_unused(settings, context):
            return condition.reason.format_map(settings.values)
    return ""


def check_action_type(settings: Settings, is_discrete: bool) -> None:
    if is_discrete and settings.family != "dqn":
        raise InputError(
            f"{settings.algo} needs continuous actions, but {settings.task} has discrete ones; "
            "use dqn or double-dqn"
        )
    if not is_discrete and settings.family == "dqn":
        raise InputError(
            f"{settings.algo} needs discrete actions, but {settings.task} has continuous ones; "
            "use InvertedPendulumDiscrete-v0, or another algorithm"
        )


def check_steps_exceed_warmup(settings: Settings) -> None:
    if settings.steps and settings.count_updates(settings.steps) < 0:
        raise InputError(
            f"steps ({settings.steps:,}) ends within the warm-up ({settings.values['warmup_steps']:,}), "
            "before the first update; raise --steps or lower --warmup-steps"
        )


def check_observed_values(settings: Settings, size: int) -> None:
    if settings.observed_values > size:
        raise InputError(
            f"observed_values is {settings.observed_values:,}, but an observation of {settings.task} has "
            f"{size:,} values; lower it, or pass 0 for all"
        )
