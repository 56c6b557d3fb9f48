"""The settings of every algorithm. Defaults are the paper's Algorithm 1, and presets override them."""

import abc
import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from mjx_rwtq.config.identifiers import ALGORITHMS, Algorithm, parse_algorithm, parse_task, strip_version
from mjx_rwtq.config.parsers import (
    ChoiceParser,
    FloatParser,
    IntegerParser,
    ListParser,
    make_positive_parser,
    parse_bool,
    parse_options,
    parse_string,
    parse_widths,
)
from mjx_rwtq.config.renamed import RENAMES, make_rename_error
from mjx_rwtq.config.settings.schema import FIELDS, define, define_group, define_rate
from mjx_rwtq.errors import InputError

PHYSICS = ChoiceParser(("auto", "fused", "mujoco", "jax", "warp"))
WHICH = ChoiceParser(("best", "last"))
SIMULATORS = ChoiceParser(("mujoco", "mjx", "both"))
NUM_ENVS = IntegerParser(1, 2**20)
SEED = IntegerParser(0, 2**31 - 257)
EPISODES = IntegerParser(1, 100_000)
FRACTION = FloatParser(0, 1)
MAX_COUNTER = 2**31 - 1  # The device counts vector steps and updates in 32 bits.

IDENTITY, BUDGET, LOGGING = "experiment", "stopping criteria", "evaluation, logging and checkpoints"
DATA, LEARNER, NETWORKS = "data collection", "optimization", "networks"


@define_group(IDENTITY)
class _Identity:
    task: str = define(
        "",
        parse_task,
        "an id that `tasks` lists, file.py:Name, brax:NAME or playground:NAME",
        "See [tasks](tasks.md). A path is relative to the working directory",
    )
    options: Mapping[str, Any] = define(
        {},
        parse_options,
        "the task's options",
        "`--option NAME=VALUE` for each, or a table `[options]`. See [tasks](tasks.md)",
    )
    algo: Algorithm = define(
        ALGORITHMS["sac-rwtq"],
        parse_algorithm,
        f"{', '.join(ALGORITHMS)}, or your own as file.py:Name",
        "See [the built-in ones](algorithms.md) and [your own](own-algorithm.md)",
    )
    preset: str = define("fast", ChoiceParser(("fast", "paper")), "the set of default hyperparameters")
    seed: int = define(0, SEED, "random seed")
    seeds: int = define(
        1,
        IntegerParser(1, 256),
        "number of consecutive seeds to train at once",
        "On a CPU, two seeds use two cores better than one does",
    )


@define_group(BUDGET)
class _Budget:
    steps: int | None = define(
        10**6,
        IntegerParser(),
        "total environment steps per seed",
        "It must exceed the warm-up, except with `--init-from`",
    )
    max_seconds: float | None = define(
        None,
        make_positive_parser(1e8),
        "limit on the total training time",
        "Unless `steps` is also set, there is no step limit",
    )
    target_return: float | None = define(
        None,
        FloatParser(),
        "stop when new evaluation episodes confirm this return for every seed",
        "See [evaluation](runs.md#evaluation)",
    )


@define_group(LOGGING)
class _Logging:
    eval_every: int = define(10_000, IntegerParser(), "steps between evaluations in C MuJoCo")
    eval_episodes: int = define(
        10,
        EPISODES,
        "minimum episodes per evaluation; more are run if the variance is high",
        "See [evaluation](runs.md#evaluation)",
    )
    track_bias: bool = define(False, parse_bool, "also measure the critics' bias at each evaluation")
    log_every: int = define(2_000, IntegerParser(), "steps between rows of metrics")
    checkpoint_seconds: float = define(120.0, make_positive_parser(1e8), "seconds between checkpoints")
    keep_checkpoints: int = define(2, IntegerParser(1, 10**6), "number of checkpoints to keep")
    save_buffer: bool = define(True, parse_bool, "save the replay buffer, for an exact resume")
    wandb_project: str | None = define(
        None, parse_string, "also log to this Weights & Biases project, or none"
    )


@define_group(DATA)
class _Data:
    num_envs: int = define(1, NUM_ENVS, "number of parallel environments")
    physics: str = define(
        "auto",
        PHYSICS,
        "backend: automatic, fused kernel, C MuJoCo, plain MJX or Warp",
        "See [backends](physics.md#backends)",
    )
    simplified_physics: bool = define(
        False,
        parse_bool,
        "train on the task's simplified model, if any",
        "See [simplified physics](physics.md#simplified-physics)",
    )
    episode_steps: int | None = define(
        None,
        IntegerParser(1, 10**9),
        "time limit of training episodes",
        "Evaluation always uses the task's time limit",
    )
    stagger_episodes: bool = define(False, parse_bool, "truncate the first episodes at random lengths")
    observed_values: int = define(
        0,
        IntegerParser(0, 10**9),
        "learn from only the first N observation values; 0 means all",
        "The policy still takes the whole observation",
        since=2,
    )
    normalize_observations: bool = define(False, parse_bool, "normalize by running mean and variance")
    reward_shift: float = define_rate(
        0.0,
        FloatParser(-1e6, 1e6),
        "constant added to training rewards",
        "Logged and evaluation returns exclude it; `bias` includes it",
        since=2,
    )
    penalty_ramp: int = define_rate(
        0,
        IntegerParser(0),
        "penalty curriculum: steps over which negative reward terms rise from 0 to full weight",
        "Reported returns use the full weight. See [penalties](hyperparameters.md#penalty-curriculum)",
        since=7,
    )
    normalize_rewards: bool = define(
        False,
        parse_bool,
        "rescale values so that observed returns span -4 to 4",
        "See [rewards](hyperparameters.md#reward-normalization)",
    )


@define_group(LEARNER)
class _Learner:
    batch_size: int = define(256, IntegerParser(1, 2**20), "transitions per update")
    gamma: float = define_rate(0.99, FRACTION, "discount factor")
    learning_rate: float = define_rate(3e-4, make_positive_parser(1), "Adam's learning rate")
    halving_updates: int = define_rate(
        0,
        IntegerParser(0),
        "inverse-time decay, learning_rate / (1 + updates / halving_updates); 0 disables it",
        since=4,
    )
    decay_to: float = define_rate(
        1.0, make_positive_parser(1), "final learning-rate fraction of a cosine decay"
    )
    decay_steps: int = define_rate(10**6, IntegerParser(), "steps of the cosine decay")
    average_over: float = define_rate(
        0.0,
        FRACTION,
        "window of the actor's exponential moving average (EMA), as a fraction of the updates so far",
        "The EMA is evaluated and exported, and does not affect training",
        since=4,
    )
    beta2: float = define_rate(0.999, FloatParser(0, 0.9999), "Adam's second-moment decay", since=3)
    weight_decay: float = define_rate(
        0.0,
        FRACTION,
        "AdamW's weight decay",
        "Growing weights lower the effective learning rate of a normalized layer",
        since=3,
    )


@define_group(NETWORKS)
class _Networks:
    actor_groups: tuple[str, ...] | None = define(
        None,
        ListParser(parse_string),
        "the observation groups that the actor receives; none means all of `observe`",
        "See [observation groups](tasks.md#observation-groups)",
        since=8,
    )
    critic_groups: tuple[str, ...] | None = define(
        None,
        ListParser(parse_string),
        "the observation groups that the critics receive; none means all",
        since=8,
    )
    actor_layers: tuple[int, ...] = define((256, 256), parse_widths, "the actor's hidden widths")
    critic_layers: tuple[int, ...] = define(
        (256, 256), parse_widths, "each critic's hidden widths", "Their FLOPs dominate a run on a CPU"
    )
    activation: str = define("relu", ChoiceParser(("relu", "tanh")), "activation of the hidden layers")
    rms_norm: bool = define(False, parse_bool, "apply RMS normalization to each hidden layer")
    precision: str = define(
        "float32",
        ChoiceParser(("float32", "bfloat16")),
        "dtype of the hidden layers",
        "A CPU uses bfloat16 only in its [kernels](network-kernels.md), and with AVX-512 BF16",
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(_Networks, _Learner, _Data, _Logging, _Budget, _Identity, abc.ABC):
    """The resolved settings of a run. Each algorithm family has a subclass, which adds its own."""

    is_off_policy: ClassVar[bool]
    custom_values: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The values of `algo.fields`.
    # These two select the run's defaults, so that `--config` can distinguish those from explicit values.
    task_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    resolved_on: str = dataclasses.field(default="cpu", compare=False)  # "cpu" or "gpu".

    def __post_init__(self) -> None:
        if (self.steps or 0) > self._step_limit:
            raise InputError(
                f"steps must be at most {self._step_limit:,} with this num_envs and rate of updates"
            )

    if not TYPE_CHECKING:  # Type checking confines the built-in code to the settings of its own family.

        def __getattr__(self, name: str) -> Any:
            """Return another family's setting: its default, unless a custom setting reuses its name."""
            if name in RENAMES:
                raise make_rename_error(name)
            if name in FIELDS:
                return self.custom_values.get(name, FIELDS[name].default)
            return object.__getattribute__(self, name)

    @property
    @abc.abstractmethod
    def iteration_steps(self) -> int:
        """The environment steps in one iteration of the device loop."""

    @property
    @abc.abstractmethod
    def updates_per_step(self) -> float: ...

    def count_updates(self, steps: float) -> float:
        return steps * self.updates_per_step

    def count_iterations(self, steps: int) -> int:
        return -(-steps // self.iteration_steps)

    @property
    def iterations(self) -> int:
        return self.count_iterations(self.steps or self._step_limit)

    @property
    def _step_limit(self) -> int:
        return int(MAX_COUNTER * min(self.num_envs, 1 / self.updates_per_step))

    @property
    def family(self) -> str:
        return self.algo.family

    @property
    def task_name(self) -> str:
        return strip_version(self.task)

    @property
    def all_seeds(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in FIELDS} | dict(self.custom_values)

    def get_used_values(self) -> dict[str, Any]:
        """Return the non-empty settings of this algorithm."""
        names = self.__dataclass_fields__.keys() | self.custom_values.keys()
        return {
            name: value for name, value in self.values.items() if name in names and value not in (None, {})
        }

    def get_rates(self) -> dict[str, float]:
        """Return the settings of this family that `define_rate` declares."""
        names = (name for name in self.__dataclass_fields__ if name in FIELDS and FIELDS[name].is_traced)
        return {name: getattr(self, name) for name in names}

    def bind_rates(self, rates: Mapping[str, Any]) -> Self:
        """Return a copy with `rates` as attributes, which may be tracers. Its `values` are unchanged."""
        bound = copy.copy(self)
        vars(bound).update(rates, values=self.values)
        return bound
