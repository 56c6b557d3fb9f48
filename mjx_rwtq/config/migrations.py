"""Converts a parsed `config.toml` or `run.json` of an older format to the current one, in memory."""

import contextlib
import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from mjx_rwtq.config.identifiers import get_base_algorithm, parse_algorithm
from mjx_rwtq.config.parsers import IntegerParser
from mjx_rwtq.config.renamed import RENAMES
from mjx_rwtq.config.settings import FIELDS, LEARNER, NETWORKS, Settings, get_group_names, is_used
from mjx_rwtq.errors import InputError

Table = dict[str, Any]


def get_settings_version() -> int:
    return max(field.since for field in FIELDS.values())


def migrate_config(table: Table, path: Path) -> Table:
    """Update `table`, read from `path`, in place. A user's file has no versions, and counts as current.

    Return the defaults of the settings that are newer than the file, which no preset may replace.
    """
    if format_version := table.pop("format_version", None):
        _rename_settings(table, format_version)
        table.setdefault("settings_version", min(format_version, 3))  # Up to 3, the two were equal.
    version = IntegerParser()("settings_version", table.get("settings_version", get_settings_version()))
    table["settings_version"] = version

    algo = parse_algorithm("algo", table.get("algo", Settings.algo))
    if "algorithm" in table:
        with report_malformed_key("[algorithm]"):
            algo = get_base_algorithm(table["algorithm"]["family"])
    newer_defaults = {
        name: field.default for name, field in FIELDS.items() if field.since > version and is_used(name, algo)
    }

    # Before format 4, a run's file is recognized by listing every setting, except for cleared ones.
    required = {name for name in get_group_names(LEARNER, NETWORKS) if FIELDS[name].default is not None}
    if required | {"task", "algo", "preset"} <= table.keys() | newer_defaults.keys():
        table.setdefault("written_for", [table.get(name, "") for name in ("task", "algo", "preset", "steps")])
    if "resolved_on" not in table:
        table["resolved_on"] = _read_first_platform(path.with_name("run.json"))
    return newer_defaults


def migrate_history(history: Table) -> Table:
    """Add the keys that the `run.json` of an older run lacks."""
    launches = [{"discarded_metrics": False} | launch for launch in history.get("starts", [])]
    return {"task": None, "algo": None} | history | {"starts": launches}


@contextlib.contextmanager
def report_malformed_key(key: str) -> Iterator[None]:
    """Raise `InputError` if the block fails to read `key`, which a run writes and a user must not edit."""
    try:
        yield
    except (AttributeError, KeyError, StopIteration, TypeError, ValueError) as error:
        raise InputError(f"{key} has been edited; restore it, or remove it") from error


def _rename_settings(table: Table, format_version: int) -> None:
    renames = {
        name: entry.new_name for name, entry in RENAMES.items() if format_version < entry.format_version
    }

    def rename_keys(values: Table, custom_names: Collection[str] = ()) -> None:
        for name, new_name in renames.items():
            if name in values and name not in custom_names and new_name not in values:
                values[new_name] = values.pop(name)

    with report_malformed_key("[algorithm]"):
        algorithm = table.get("algorithm", {})
        rename_keys(algorithm.get("defaults", {}))
        rename_keys(table, algorithm.get("own", ()))
    with report_malformed_key("task_defaults"):
        pairs = (entry.split("=", 1) for entry in table.get("task_defaults", []))
        table["task_defaults"] = [f"{renames.get(name, name)}={value}" for name, value in pairs]


def _read_first_platform(history_path: Path) -> str:
    """Return the platform of a run's first launch, or "cpu" for a config file that is not in its run."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return "cpu" if json.loads(history_path.read_bytes())["starts"][0]["device"] == "cpu" else "gpu"
    return "cpu"
