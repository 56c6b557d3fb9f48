"""Identifies a task by its id and options. JAX and MuJoCo are imported only when the task is instantiated."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import rwtq_envs
from mjx_rwtq.config.identifiers import get_source_file, get_stored_id, parse_task
from mjx_rwtq.errors import InputError
from mjx_rwtq.user_code.definition import Definition, Fingerprint

if TYPE_CHECKING:
    from rwtq_envs.adapter import ExternalEnvAdapter
    from rwtq_envs.task import Task

TaskOptions = Mapping[str, Any]


@dataclass(frozen=True)
class TaskSource:
    """Everything that is needed to instantiate a task and to fingerprint it."""

    id: str
    definition: Definition | None = None  # Only a user's task has one.
    options: TaskOptions = field(default_factory=dict)
    is_legacy_suite: bool = False  # A Brax or Playground task of a run up to version 0.4: no fingerprint.

    @staticmethod
    def from_name(task: Any, options: TaskOptions | None = None) -> "TaskSource":
        """Resolve the task name or class that the user passed."""
        if isinstance(task, type):
            definition = Definition.from_class(task)
        elif get_source_file(name := parse_task("task", task)):
            definition = Definition.from_name(name, "the task's Python file, as in robot.py:Robot")
        else:
            return TaskSource(name, options=options or {})
        return TaskSource(definition.id, definition, options or {})

    @staticmethod
    def from_stored(
        task_id: str,
        fingerprint: Fingerprint | None,
        override: Any = None,
        options: TaskOptions | None = None,
    ) -> "TaskSource":
        """Resolve the task of a run or a policy. `override` is the class or current path of a user's task."""
        task_id, options = get_stored_id(parse_task("task", task_id)), options or {}
        if override is not None:
            is_user_task = isinstance(override, type) or get_source_file(parse_task("task", override))
            if not (is_user_task and get_source_file(task_id)):
                raise InputError(f"--task only locates the file of a user's task; remove it for {task_id}")
            return TaskSource.from_name(override, options)
        if not get_source_file(task_id):
            is_legacy_suite = fingerprint is None and task_id not in rwtq_envs.CATALOG
            return TaskSource(task_id, None, options, is_legacy_suite)
        if definition := Definition.from_path_token(task_id, (fingerprint or {}).get("place", "")):
            return TaskSource(task_id, definition, options)
        raise InputError(
            f"the task's file was not found at its last known path; pass DIRECTORY/{task_id} as the task of "
            "train, or as --task"
        )

    @property
    def is_built_in(self) -> bool:
        return self.id in rwtq_envs.CATALOG

    @property
    def is_gymnasium_task(self) -> bool:
        """Whether Gymnasium has the same environment, which is then used for evaluation."""
        return self.is_built_in and rwtq_envs.CATALOG[self.id].in_gymnasium

    @property
    def is_external_env(self) -> bool:
        """Whether the task wraps a Brax or MuJoCo Playground environment."""
        if self.is_built_in:
            return False
        from rwtq_envs.adapter import ExternalEnvAdapter

        return isinstance(self.task, ExternalEnvAdapter)

    @functools.cached_property
    def task(self) -> "Task":
        from mjx_rwtq.user_code import loading

        if self.is_built_in:
            return loading.load_built_in_task(self.id, self.options)
        if self.definition:
            return loading.load_user_task(self.definition, self.options)
        return loading.load_suite_task(self.id, self.options, self.is_legacy_suite)

    @functools.cached_property
    def fingerprint(self) -> Fingerprint | None:
        """The fingerprint to store. Computing it registers the file's path in the user's cache."""
        if self.is_built_in and rwtq_envs.CATALOG[self.id].reads_data:
            return {"data": cast("Any", self.task).data_hash}
        if self.is_built_in or self.is_legacy_suite:
            return None
        from mjx_rwtq.user_code.fingerprint import compute_suite_fingerprint, compute_task_fingerprint

        if self.definition is None:
            return compute_suite_fingerprint(cast("ExternalEnvAdapter", self.task), self.options)
        path_token = self.definition.register_path()
        return {"place": path_token} | compute_task_fingerprint(self.definition, self.task)

    def describe_changes(self, stored: Fingerprint | None) -> str:
        """Return what differs from the `stored` fingerprint: "code", "model", both, "input data" or ""."""
        if self.fingerprint is None:
            return ""
        if self.is_built_in:
            return "" if stored == self.fingerprint else "input data"
        from mjx_rwtq.user_code.fingerprint import find_task_changes

        return " and ".join(find_task_changes(stored or {}, self.fingerprint, self.task))
