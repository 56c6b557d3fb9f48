"""Reviews the resolved settings of a new run: which have no effect, and which differ from its source's."""

import logging
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from types import FrameType
from typing import Any

from mjx_rwtq.config.defaults import fill_defaults
from mjx_rwtq.config.parsers import format_value
from mjx_rwtq.config.settings import BUDGET, FIELDS, LOGGING, Settings, get_group_names, is_used
from mjx_rwtq.config.settings.families import SacSettings
from mjx_rwtq.config.validation import AGENT_SETTINGS, RunContext, explain_unused
from mjx_rwtq.errors import InputError

_log = logging.getLogger(__name__)
# A comparison of algorithms shares these, like other families' settings, so an unused one only warns.
_LAYER_WIDTHS = "actor_layers", "critic_layers"
_UNLISTED_CHANGES = get_group_names(BUDGET, LOGGING) | {"task", "options", "seed", "seeds"}
_BULK_ACCESSORS = "values", Settings.get_used_values.__name__, "__dict__"
# These modules read settings to copy and validate them, on behalf of their caller.
_FORWARDING_MODULES = "dataclasses", "functools", Settings.__module__, SacSettings.__module__


class SettingReads:
    """Records which settings a custom algorithm reads. Trace the agent with `recorded_settings`."""

    def __init__(self, settings: Settings) -> None:
        # A class attribute becomes an attribute of the agent, whose reads are not recorded.
        self.by_user_code = {name for name in FIELDS if hasattr(settings.algo.definition.member, name)}
        self.by_builtin_code: set[str] = set()
        record_read = self._record_read

        class RecordedSettings(type(settings)):  # type: ignore[misc]
            def __getattribute__(self, name: str) -> Any:
                record_read(name, sys._getframe(1))
                return super().__getattribute__(name)

        values = {field.name: getattr(settings, field.name) for field in fields(settings)}
        self.recorded_settings = RecordedSettings(**values)

    def _record_read(self, name: str, frame: FrameType) -> None:
        if name not in FIELDS and name not in _BULK_ACCESSORS:
            return
        caller = frame
        while caller.f_back and _get_module_name(caller) in _FORWARDING_MODULES:
            caller = caller.f_back
        if not _get_module_name(caller).startswith("mjx_rwtq."):
            self.by_user_code.update(FIELDS if name in _BULK_ACCESSORS else [name])
        elif caller is frame:
            self.by_builtin_code.add(name)


def _get_module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


@dataclass(frozen=True)
class SettingsReview:
    overrides: Mapping[str, Any]  # From flags, a config file and the source run.
    explicit_names: Collection[str]  # The overrides that the user wrote.
    context: RunContext

    def check_used(self, settings: Settings, reads: SettingReads | None = None) -> None:
        """Raise for an explicit override that has no effect, and warn of one copied from another run.

        `reads` are those of a custom algorithm, which may ignore a setting or give it a new meaning.
        """
        names = [name for name in FIELDS if name in self.overrides and is_used(name, settings.algo)]
        if "rho" in names and "rho" in self.explicit_names:  # It implies the reducer.
            names.remove("reducer")
        for name in names:
            if not (reason := self._explain_unused(name, settings, reads)):
                continue
            is_explicit = name in self.explicit_names
            if name in _LAYER_WIDTHS:
                should_warn = is_explicit
            elif is_explicit:
                raise InputError(f"{name} is unused, because {reason}; remove it")
            else:
                should_warn = not _is_default(name, settings)
            if should_warn:
                _log.warning("%s is unused, because %s.", name, reason)

    def log_changes(self, settings: Settings, source: Settings, source_path: Path) -> None:
        """List the settings that differ from those of `source`, the run with the initial weights."""
        changes = [
            f"{name} {format_value(source.values[name])} -> {format_value(value)}"
            + ("" if name in self.overrides else " (default)")
            for name, value in settings.values.items()
            if name not in _UNLISTED_CHANGES
            and all(is_used(name, algo) for algo in (source.algo, settings.algo))
            and value != source.values[name]
            and not explain_unused(name, settings, self.context)
        ]
        if changes:
            _log.warning("Settings that differ from those of %s: %s.", source_path, "; ".join(changes))

    def _explain_unused(self, name: str, settings: Settings, reads: SettingReads | None) -> str:
        if reads and name in reads.by_user_code:
            return ""
        if reason := explain_unused(name, settings, self.context):
            return reason
        if name == "guidance" and not settings.values[name]:  # The collector then omits the reference action.
            return ""
        is_unread = reads and name in AGENT_SETTINGS and name not in reads.by_builtin_code
        return f"{settings.algo} never reads it" if is_unread else ""


def _is_default(name: str, settings: Settings) -> bool:
    identity = {key: getattr(settings, key) for key in ("task", "algo", "preset")}
    default = fill_defaults(identity, settings.resolved_on, settings.task_defaults)[name]
    return settings.values[name] == default or (
        name == "decay_steps" and settings.decay_steps == settings.steps
    )
