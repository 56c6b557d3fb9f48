"""The validated arguments of a `train` call. Parsing them imports JAX only for a custom algorithm."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mjx_rwtq.config import defaults, identifiers
from mjx_rwtq.config.identifiers import Algorithm, get_stored_id
from mjx_rwtq.config.overrides import (
    check_rho_is_used,
    parse_settings,
    resolve_finetune_settings,
    resolve_resume_settings,
)
from mjx_rwtq.config.parsers import OptionalParser
from mjx_rwtq.config.placement import PLACEMENT_OPTIONS, Placement
from mjx_rwtq.config.settings import Settings, is_used
from mjx_rwtq.config.toml_file import METADATA_KEYS, ConfigFile
from mjx_rwtq.config.validation import RunContext, check_steps_exceed_warmup
from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime import machine
from mjx_rwtq.runtime.files import PathLike, expand_user_path
from mjx_rwtq.runtime.jax_settings import use_jax_defaults
from mjx_rwtq.storage import run_directory
from mjx_rwtq.storage.run_directory import RunDirectory
from mjx_rwtq.training.settings_review import SettingsReview
from mjx_rwtq.user_code.definition import Definition
from mjx_rwtq.user_code.source import TaskSource

_log = logging.getLogger(__name__)
# A custom algorithm cannot declare a setting with the name of a CLI option, `train` argument or TOML key.
_RESERVED_NAMES = {
    *("command", "request", "help", "json", "quiet", "option", "print_config"),
    *("run", "config", "init_from", "callback", *PLACEMENT_OPTIONS, *METADATA_KEYS),
}


class TrainRequest:
    """Built in two steps, the constructor and then the flags, since the algorithm defines the valid flags."""

    def __init__(
        self,
        algo: Any = None,
        run: PathLike | None = None,
        config: PathLike | None = None,
        init_from: PathLike | None = None,
    ) -> None:
        machine.require_posix()
        if run is not None and not str(run).strip():
            raise InputError("run is empty; pass a directory, or omit it to create a new one")
        self.run = None if run is None else RunDirectory(expand_user_path(run))
        if self.run:
            self.run.check_usable()
        self.resumed_run = self.run if self.run and self.run.exists else None
        source = self._resolve_init_from(init_from)
        self.source_run: RunDirectory | None = None  # It provides the initial weights.
        self.lineage: dict[str, Any] = {"initialized_from": None}
        if source:
            self.source_run, self.source_seed_index = run_directory.locate_seed(expand_user_path(source))
            self.lineage = run_directory.read_lineage(expand_user_path(source))
        self._config = ConfigFile(expand_user_path(config)) if config else None
        # A stored run must not choose the code to execute, so the directories in its config are ignored.
        self._config_run = _find_run_with_config(expand_user_path(config)) if config else None
        self._previous_run = self.resumed_run or self.source_run
        self._has_algo_flag = algo is not None
        self.explicit_algo = self._select_algorithm(algo)  # If None, the task may name one.
        self.algo = self.explicit_algo or Settings.algo

    def parse_flags(self, values: Mapping[str, Any]) -> "TrainRequest":
        """Parse the remaining flags. Raise `InputError` for those that are invalid for every task."""
        task, flags = values.get("task"), dict(values)
        placement = {name: flags.pop(name) for name in PLACEMENT_OPTIONS if name in flags}
        self.placement = Placement(**parse_settings(placement, PLACEMENT_OPTIONS))
        optional = [
            name for name, field in self.algo.fields.items() if isinstance(field.parser, OptionalParser)
        ]
        flags |= {name: "none" for name in optional if flags.get(name, "") is None}
        flags |= {"task": TaskSource.from_name(task).id} if isinstance(task, type) else {}
        flags = parse_settings(flags | ({"algo": self.algo} if self._has_algo_flag else {}), self.algo.fields)
        check_rho_is_used(flags)

        overrides = self._config.merge_flags(flags, self.algo) if self._config else flags
        if self._config_run and "task" in overrides and "task" not in flags:
            overrides["task"] = get_stored_id(overrides["task"])
        requested_task = None
        if "task" in overrides:
            requested_task = TaskSource.from_name(task if isinstance(task, type) else overrides["task"])
            overrides["task"] = requested_task.id
        if self.source_run:
            overrides = resolve_finetune_settings(self.source_run.load_settings(self.algo), overrides)
        if not (requested_task or self._previous_run):
            raise InputError("no task was given; pass one, such as HalfCheetah-v5 (`tasks` lists them)")
        self.overrides = overrides
        self._explicit_names = {*flags, *(self._config.explicit_names if self._config else ())}

        self._saved_settings = saved = self.resumed_run.load_settings(self.algo) if self.resumed_run else None
        self._resume_settings = saved and resolve_resume_settings(saved, overrides)
        options = saved.options if saved else overrides.get("options", {})
        self.task = self._select_task(requested_task, options)
        return self

    def resolve_settings(self, platform: str) -> Settings:
        """Resolve the settings for `platform`. For a new run this loads the task, which supplies defaults."""
        from mjx_rwtq.training.task_defaults import compute_task_defaults

        settings = self._resume_settings or defaults.resolve_new_settings(
            self.overrides,
            platform,
            compute_task_defaults(self.task.task, platform, self.overrides.get("algo")),
        )
        explicit_names = (name for name in self.overrides if name in self._explicit_names)
        if unused := [name for name in explicit_names if not is_used(name, settings.algo)]:
            _log.warning("%s does not use %s.", settings.algo, ", ".join(unused))
        # A run with pretrained weights can be evaluated from its first step, so it needs no minimum budget.
        has_new_budget = self._saved_settings is None or self._saved_settings.steps != settings.steps
        if has_new_budget and not self.source_run:
            check_steps_exceed_warmup(settings)
        if settings.algo.is_built_in:  # A custom algorithm is checked when it is traced.
            self.review.check_used(settings)
        if self.source_run:
            self.review.log_changes(settings, self.source_run.load_settings(self.algo), self.source_run.path)
        return settings

    @property
    def review(self) -> SettingsReview:
        """The review of the overrides. A resumed run passed it before, so it accepts any matching flags."""
        from rwtq_envs.task import overrides_method

        context = RunContext(functools.partial(overrides_method, self.task.task), bool(self.source_run))
        return SettingsReview({} if self.resumed_run else self.overrides, self._explicit_names, context)

    def check_run_unchanged(self) -> None:
        """Raise if another process changed the run's settings before this one acquired the lock."""
        if self.run and self.run.exists and self.run.load_settings(self.algo) != self._saved_settings:
            raise InputError(f"another process has just trained {self.run.path}; run the command again")

    def _resolve_init_from(self, init_from: PathLike | None) -> PathLike | None:
        """Validate `init_from` against the resumed run. Return it, or None if that run has a checkpoint."""
        if not (run := self.resumed_run):
            return init_from
        source_name = run.load_history()["initialized_from"]
        if init_from and not (source_name and run.was_initialized_from(expand_user_path(init_from))):
            raise InputError(
                f"{run.path} did not start from {init_from}; remove --init-from, or choose another --run"
            )
        if run_directory.list_checkpoint_steps(run.checkpoints_path):
            return None
        if run.has_recorded_checkpoint():
            raise InputError(
                f"{run.path} has lost its checkpoints, so it cannot resume; choose another --run"
            )
        if source_name and not init_from:
            raise InputError(f"{run.path} has saved no weights yet; pass --init-from {source_name} again")
        return init_from

    def _select_algorithm(self, algo_flag: Any) -> Algorithm | None:
        """Take it from the flag, else the config file, else the previous run."""
        if algo_flag is not None:
            return load_algorithm(algo_flag)
        if self._config and (algo := self._config.algo) is not None:
            if self._config_run and not algo.is_built_in:
                return load_run_algorithm(self._config_run)
            return load_algorithm(algo)
        return load_run_algorithm(self._previous_run) if self._previous_run else None

    def _select_task(self, task: TaskSource | None, options: Mapping[str, Any]) -> TaskSource:
        """Return the task. A resumed run keeps its stored version of a suite's task; a new run does not."""
        if self.resumed_run and not (task and task.definition):
            return self.resumed_run.load_task()
        if task is None:
            assert self._previous_run
            task = self._previous_run.load_task()
        return TaskSource(task.id, task.definition, options)


def _find_run_with_config(config_path: Path) -> RunDirectory | None:
    run = RunDirectory(config_path.parent)
    return run if config_path.name == run_directory.CONFIG_FILE and run.exists else None


def load_algorithm(value: Any) -> Algorithm:
    """Return the algorithm that `value` specifies: a built-in name, a `FILE:Class` or a class."""
    if isinstance(value, type):
        return _load_custom_algorithm(Definition.from_class(value))
    algo = identifiers.parse_algorithm("algo", value)
    if not algo.source_name:
        return algo
    return _load_custom_algorithm(
        Definition.from_name(algo.source_name, "the algorithm's Python file, as in redq.py:Redq")
    )


def load_run_algorithm(run: RunDirectory, location: Any = None) -> Algorithm:
    """Return the algorithm of `run`. `location` is a custom one's class, or its current `FILE:Class`."""
    algo = run.load_settings().algo
    if location is not None:
        if (requested := load_algorithm(location)) != algo:
            raise InputError(f"{run.path} was trained with {algo}, not {requested}; remove --algo")
        return requested
    if algo.is_built_in:
        return algo
    path_token = (run.load_algo_fingerprint() or {}).get("place", "")
    if definition := Definition.from_path_token(str(algo), path_token):
        return _load_custom_algorithm(definition)
    raise InputError(f"the algorithm's file is not at its last known path; pass --algo DIRECTORY/{algo}")


def _load_custom_algorithm(definition: Definition) -> Algorithm:
    machine.limit_xla_threads()  # Importing the user's file may initialize JAX.
    with use_jax_defaults():
        from mjx_rwtq.agents import user_algorithm

        return user_algorithm.make_algorithm(definition, _RESERVED_NAMES)
