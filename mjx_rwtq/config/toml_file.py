"""Reads and writes settings as TOML: a user's file, or the resolved config of a run."""

import contextlib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from mjx_rwtq.config.identifiers import Algorithm, parse_algorithm
from mjx_rwtq.config.migrations import get_settings_version, migrate_config, report_malformed_key
from mjx_rwtq.config.overrides import (
    check_rho_is_used,
    encode_none,
    merge_overrides,
    merge_run_config,
    normalize_key,
    parse_settings,
)
from mjx_rwtq.config.parsers import ChoiceParser, Field, format_value
from mjx_rwtq.config.settings import FIELDS, Settings
from mjx_rwtq.errors import InputError, check_format_version

FORMAT_VERSION = 7  # Of the whole run directory.
METADATA_KEYS = (
    "format_version",
    "settings_version",
    "written_for",
    "resolved_on",
    "task_defaults",
    "algorithm",
)
_MAX_BYTES = 2**20

Values = dict[str, Any]


class ConfigFile:
    """A TOML file. Its values are parsed on demand, because its algorithm may define custom settings."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._wrap_errors():
            with path.open("rb") as file:
                content = file.read(_MAX_BYTES + 1)
            if len(content) > _MAX_BYTES:
                raise InputError("it is over 1 MB, so it cannot be a config file")
            self._table = table = tomllib.loads(content.decode("utf-8-sig"))
            check_format_version("it", table.get("format_version", FORMAT_VERSION), FORMAT_VERSION)
            self._newer_defaults = migrate_config(table, path)

            is_newer = table.pop("settings_version") > get_settings_version()
            self._stored_algo = _parse_algorithm_table(table.pop("algorithm", None))
            self._written_for = _parse_written_for(table.pop("written_for", None))
            self.task_defaults = _parse_task_defaults(table.pop("task_defaults", []))
            self.resolved_on = ChoiceParser(("cpu", "gpu"))("resolved_on", table.pop("resolved_on"))
            for name, value in table.items():
                if isinstance(value, dict) and normalize_key(name) != "options":
                    raise InputError(f"settings belong at the top level; remove the heading [{name}]")
                if is_newer and name not in FIELDS and not self._stored_algo:
                    raise InputError(f"{name} is a setting of a newer version; upgrade mjx-rwtq")
            if self._written_for and "reducer" not in table and table.get("rho") == FIELDS["rho"].default:
                del table["rho"]  # A run writes rho for any reducer, so it does not imply the fixed one.
            algo_names = [value for name, value in table.items() if normalize_key(name) == "algo"]
            self.algo = parse_algorithm("algo", algo_names[0]) if algo_names else None
        # The settings that the user wrote. A run's config has none, as it lists every setting.
        self.explicit_names = set() if self._written_for else set(map(normalize_key, table))

    def read_values(self, loaded: Algorithm | None = None) -> Values:
        """Return the settings. The algorithm `loaded` replaces the placeholder with the same name."""
        algorithms = filter(None, (self._stored_algo, loaded))
        fields = {name: field for algo in algorithms for name, field in algo.fields.items()}
        with self._wrap_errors():
            return self._resolve_algo(self._newer_defaults | parse_settings(self._table, fields), loaded)

    def merge_flags(self, flags: Mapping[str, Any], loaded: Algorithm | None = None) -> Values:
        """Return the settings of the file, overridden by `flags`."""
        values = self.read_values(loaded)
        if self._written_for:
            written_for = self._resolve_algo(self._written_for, loaded)
            return merge_run_config(values, flags, written_for, self.resolved_on, self.task_defaults)
        check_rho_is_used(values)
        return merge_overrides(values, flags)

    def _resolve_algo(self, values: Values, loaded: Algorithm | None) -> Values:
        """Replace the placeholder of a user's algorithm with `loaded`, or else with the stored one."""
        for algo in loaded, self._stored_algo:
            if algo and algo == values.get("algo"):
                return values | {"algo": algo}
        return values

    @contextlib.contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read {self._path}: {error.strerror}") from error
        except UnicodeDecodeError as error:
            raise InputError(f"{self._path} is not UTF-8 text; save it as UTF-8") from error
        except tomllib.TOMLDecodeError as error:
            hint = 'lines look like gamma = 0.99 or steps = "1M", with strings in straight quotes'
            raise InputError(f"{self._path} is not valid TOML: {error}; {hint}") from error
        except InputError as error:
            raise InputError(f"{self._path}: {error}") from error


def format_config(resolved: Settings) -> str:
    values, algo = resolved.get_used_values(), resolved.algo
    values |= encode_none(resolved.custom_values)
    metadata: Values = {
        "written_for": [resolved.task_name, algo, resolved.preset, str(resolved.steps or "")],
        "resolved_on": resolved.resolved_on,
    }
    if resolved.task_defaults:
        metadata["task_defaults"] = [
            f"{name}={format_value(value)}" for name, value in resolved.task_defaults.items()
        ]
    tables = {"options": values.pop("options")} if resolved.options else {}
    if not algo.is_built_in:
        metadata["algorithm"] = {
            "name": algo,
            "family": algo.family,
            "own": list(algo.fields),
            "defaults": encode_none(algo.defaults),
        }
    versions = {"format_version": FORMAT_VERSION, "settings_version": get_settings_version()}
    comment = "# What the values were resolved for. Leave it as it is, so that edits to them are noticed.\n"
    return tomli_w.dumps(versions | values) + comment + tomli_w.dumps(metadata | tables)


def _parse_algorithm_table(table: Any) -> Algorithm | None:
    """Return the stored description of a user's algorithm, with which a run opens without its code."""
    if table is None:
        return None
    with report_malformed_key("[algorithm]"):
        fields = {name: Field("", None, _parse_stored_value, "") for name in table["own"]}
        return Algorithm.create(
            table["name"], table["family"], parse_settings(table["defaults"]), fields=fields
        )


def _parse_written_for(entries: Any) -> Values:
    if entries is None:
        return {}
    with report_malformed_key("written_for"):
        task, algo, preset, steps = entries
    return {"steps": None} | parse_settings(
        {"task": task, "algo": algo, "preset": preset, "steps": steps or None}
    )


def _parse_task_defaults(entries: Any) -> Values:
    """Parse `NAME=VALUE` entries, skipping the settings of newer versions."""
    with report_malformed_key("task_defaults"):
        pairs = (entry.split("=", 1) for entry in entries)
        return parse_settings({name: value for name, value in pairs if name in FIELDS})


def _parse_stored_value(name: str, value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
