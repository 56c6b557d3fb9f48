"""The settings of each algorithm family, with their constraints and their step arithmetic."""

from fractions import Fraction

from mjx_rwtq.config.parsers import (
    ChoiceParser,
    FloatParser,
    IntegerParser,
    make_positive_parser,
    parse_bool,
    parse_widths,
)
from mjx_rwtq.config.settings.common import FRACTION, MAX_COUNTER, Settings
from mjx_rwtq.config.settings.schema import define, define_group, define_rate
from mjx_rwtq.errors import InputError

SAC, TD3, DQN = "the SAC family", "TD3 and DDPG", "DQN and Double DQN"
MODEL_BASED = "MB-RWTQ"


@define_group("all but PPO")
class ReplaySettings(Settings):
    is_off_policy = True

    critics: int = define(1, IntegerParser(1, 32), "number of critics")
    reducer: str = define(
        "random-weighted",
        ChoiceParser(("random-weighted", "min", "mean", "fixed")),
        "how the critics' values form one target",
    )
    rho: float = define_rate(0.5, FRACTION, "fixed weight of the minimum; implies reducer fixed")
    rho_per: str = define("sample", ChoiceParser(("sample", "batch")), "how often a random rho is sampled")
    buffer_size: int = define(10**6, IntegerParser(1, MAX_COUNTER), "transitions in the replay buffer")
    warmup_steps: int = define(10_000, IntegerParser(0), "initial steps with random actions and no updates")
    update_ratio: float = define(
        1.0, FloatParser(1e-6, 1000), "update-to-data (UTD) ratio: updates per environment step"
    )
    recency: float = define_rate(
        1.0,
        FloatParser(1, 10),
        "recency-weighted replay: a sample's relative age is a uniform number to this power",
        "1 is uniform sampling. At 3, half of the samples come from the newest eighth of the buffer",
        since=5,
    )
    noise_hold: float = define(0.0, FloatParser(0, 0.99), "probability of repeating exploration noise")
    longest_hold: int = define(
        1,
        IntegerParser(1, 1000),
        "temporally correlated exploration noise: the longest mean noise repeat",
        "The environments' mean repeats range from 1 to this many steps",
        since=4,
    )

    @property
    def iteration_steps(self) -> int:
        return self.num_envs

    @property
    def updates_per_step(self) -> float:
        return self.update_ratio

    def count_updates(self, steps: float) -> float:
        return super().count_updates(steps - float(self.warmup_steps))

    @property
    def updates_per_round(self) -> int:
        """The critic updates in one round, which is one call of `Agent.update`."""
        return 1

    @property
    def rounds_per_iteration(self) -> Fraction:
        """The bound on its denominator keeps the device's integer products in 32 bits."""
        rounds = Fraction(self.update_ratio) * self.num_envs / self.updates_per_round
        return max(rounds.limit_denominator(2**15), Fraction(1, 2**15))


@define_group("the SAC family, TD3, DDPG and the DQNs")
class OffPolicySettings(ReplaySettings):
    compact_replay: bool = define(
        False, parse_bool, "store each observation group in its own dtype, such as uint8", since=8
    )
    n_step: int = define(1, IntegerParser(1, 32), "length of n-step returns")
    critic_l2: float = define_rate(0.0, FRACTION, "L2 penalty on the critics' parameters")

    def __post_init__(self) -> None:
        if self.buffer_size < (min_size := self.num_envs * self.n_step):
            raise InputError(f"buffer_size must be at least num_envs x n_step = {min_size:,}")
        super().__post_init__()


@define_group("the SAC family, TD3 and DDPG")
class ActorCriticSettings(OffPolicySettings):
    tau: float = define_rate(0.005, make_positive_parser(1), "Polyak coefficient of the target networks")
    policy_delay: int = define(1, IntegerParser(1, 16), "critic updates per actor update")
    actor_speed: float = define_rate(1.0, make_positive_parser(100), "the actor's learning-rate multiplier")
    action_gain: float = define(
        1.0,
        make_positive_parser(100),
        "scale of the critics' action inputs",
        "Helps with large observations. See [guides](hyperparameters.md#reference-actions)",
        since=6,
    )
    guidance: float = define_rate(
        0.0,
        FloatParser(0, 1000),
        "behavior-cloning loss weight for the task's guide (reference action)",
        "See [guides](hyperparameters.md#reference-actions)",
        since=6,
    )
    bins: int = define(
        1,
        IntegerParser(1, 1024),
        "atoms of a distributional critic; 1 is a scalar critic",
        "A distributional critic reaches higher returns more reliably, for a third more time per step",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bins > 1 and not self.normalize_rewards:
            raise InputError("bins above 1 needs normalize_rewards, which fits returns to the atoms")

    @property
    def updates_per_round(self) -> int:
        return self.policy_delay


@define_group(SAC)
class SacSettings(ActorCriticSettings):
    value_network: bool = define(True, parse_bool, "bootstrap through a V network, as Algorithm 1 does")
    alpha: float = define_rate(0.2, make_positive_parser(1000), "entropy coefficient, or its initial value")
    learn_alpha: bool = define(False, parse_bool, "tune alpha towards the target entropy")
    target_entropy_per_dim: float = define_rate(
        -1.0,
        FloatParser(-100, 0.69),
        "the target entropy, divided by the number of action dimensions",
        "The usual -dim(A) of the SAC papers is -1",
    )
    centre_entropy: bool = define(
        False,
        parse_bool,
        "subtract the target entropy from the critics' entropy bonus",
        "The bonus then stays within a distributional critic's range, and does not reward termination",
        since=4,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value_network and (self.bins > 1 or self.learn_alpha or self.policy_delay > 1):
            raise InputError(
                "value_network (Algorithm 1) needs bins = 1, policy_delay = 1 and no learn_alpha"
            )


@define_group(TD3)
class Td3Settings(ActorCriticSettings):
    exploration_noise: float = define_rate(
        0.1, FloatParser(0, 2), "standard deviation, for actions in [-1, 1]"
    )
    target_noise: float = define_rate(0.2, FloatParser(0, 2), "standard deviation of target policy smoothing")
    target_noise_clip: float = define_rate(0.5, FloatParser(0, 2), "bound of target_noise")


@define_group(MODEL_BASED)
class ModelBasedSettings(ReplaySettings):
    """An update is one step of the actor, on `batch_size` imagined rollouts."""

    imagination_horizon: int = define(32, IntegerParser(1, 256), "steps of an imagined rollout", since=9)
    terminal_weight: float = define_rate(
        1.0, FRACTION, "weight of the critics' value at the end of an imagined rollout", since=9
    )
    value_lambda: float = define_rate(0.95, FRACTION, "lambda of the critics' imagined returns", since=9)
    action_noise: float = define_rate(
        0.2,
        FloatParser(0, 2),
        "standard deviation of the exploration noise, for actions in [-1, 1]",
        "Every second environment has none",
        since=9,
    )
    surrogate_width: float = define_rate(
        0.1,
        make_positive_parser(100),
        "width of the sigmoid that gives a threshold its gradient, as a fraction of the RMS margin",
        "See [surrogate gradients](model-based.md#surrogate-gradients)",
        since=9,
    )
    exp_tail: float = define_rate(
        3.0, FloatParser(0, 100), "heaviness of the tail of the gradient of exp(-x); 0 is exact", since=9
    )
    model_layers: tuple[int, ...] = define((256, 256), parse_widths, "the model's hidden widths", since=9)
    model_window: int = define(4, IntegerParser(1, 64), "steps of the model's open-loop loss", since=9)
    model_batch_size: int = define(256, IntegerParser(1, 2**20), "windows per model update", since=9)
    model_updates: int = define(2, IntegerParser(1, 64), "model updates per actor update", since=9)

    @property
    def candidate_count(self) -> int:
        """The number of replayed states from which an update selects the starts of its rollouts."""
        return 4 * self.batch_size

    def __post_init__(self) -> None:
        if self.buffer_size < (min_size := self.num_envs * self.model_window):
            raise InputError(f"buffer_size must be at least num_envs x model_window = {min_size:,}")
        super().__post_init__()


@define_group("PPO")
class PpoSettings(Settings):
    is_off_policy = False

    rollout_steps: int = define(2048, IntegerParser(1, 2**20), "steps per environment in a rollout")
    epochs: int = define(10, IntegerParser(1, 1000), "passes over a rollout")
    gae_lambda: float = define_rate(0.95, FRACTION, "lambda of generalized advantage estimation")
    clip_range: float = define_rate(0.2, make_positive_parser(1), "clip range of the probability ratio")
    max_gradient_norm: float = define_rate(0.5, make_positive_parser(1e9), "gradient clipping norm")
    initial_std: float = define_rate(1.0, make_positive_parser(10), "initial standard deviation of actions")

    def __post_init__(self) -> None:
        if not self.batch_size <= self.iteration_steps <= 2**26:
            raise InputError(
                f"num_envs x rollout_steps must be from batch_size ({self.batch_size:,}) to {2**26:,}"
            )
        super().__post_init__()

    @property
    def iteration_steps(self) -> int:
        return self.num_envs * self.rollout_steps

    @property
    def updates_per_step(self) -> float:
        return self.epochs / self.batch_size

    @property
    def minibatches(self) -> int:
        return self.iteration_steps // self.batch_size


@define_group(DQN)
class DqnSettings(OffPolicySettings):
    double_q: bool = define(False, parse_bool, "select the target action with the online network")
    target_every: int = define(2_500, IntegerParser(1, MAX_COUNTER), "updates between target copies")
    epsilon: float = define_rate(0.1, FRACTION, "final probability of a random action")
    epsilon_steps: int = define(10**6, IntegerParser(), "steps over which epsilon anneals from 1")
