"""Generates the defaults in `--help`, and docs/settings.md."""

import itertools
from collections.abc import Mapping
from typing import Any

from mjx_rwtq.config.defaults import Values, fill_defaults
from mjx_rwtq.config.identifiers import ALGORITHMS
from mjx_rwtq.config.parsers import ChoiceParser, format_value
from mjx_rwtq.config.settings import FIELDS, is_used

_INTRODUCTION = """\
# Settings

<!-- scripts/generate_docs writes this page from mjx_rwtq/config/settings/. -->

Each is a flag, a TOML key and a keyword of `train`: see [configuration](configuration.md). The table has the
[default hyperparameters](hyperparameters.md) for a task with 6 actions, no terminations and 1,000 steps of
0.02 s, under the first algorithm that has the setting.
`mjx-rwtq train TASK --print-config` prints a run's values.

A setting marked *rate* is an input of the training program, so a built-in algorithm compiles nothing
when its value changes, unless that turns a feature on or off.
"""


def format_default(name: str, identity: Values, defaults_by_device: Mapping[str, Any] = {}) -> str:
    """Format a default for the task, algo and preset in `identity`, or for the first algo that has it.

    `defaults_by_device` maps "cpu" and "gpu" to the task's defaults.
    """
    task_algo = None if identity.get("preset") == "paper" else defaults_by_device.get("cpu", {}).get("algo")
    algo = next(
        algo
        for algo in (identity.get("algo", task_algo), *ALGORITHMS.values())
        if algo and is_used(name, algo)
    )
    identity = {"task": "", **identity, "algo": algo}
    on_cpu, on_gpu = (
        format_value(fill_defaults(identity, device, defaults_by_device.get(device, {}))[name])
        for device in ("cpu", "gpu")
    )
    return on_cpu if on_cpu == on_gpu else f"{on_cpu}; on a GPU {on_gpu}"


def render_settings_page() -> str:
    lines = [_INTRODUCTION]
    for group, fields in itertools.groupby(FIELDS.items(), lambda item: item[1].group):
        header = "| Setting | Default | With `--preset paper` | Meaning |"
        lines += f"## {_capitalize(group)}", "", header, "|---" * 4 + "|"
        for name, field in fields:
            fast, paper = (format_default(name, {"preset": preset}) for preset in ("fast", "paper"))
            meaning = _capitalize(field.help)
            if isinstance(field.parser, ChoiceParser):
                meaning += ": " + ", ".join(f"`{option}`" for option in field.parser.options)
            meaning += f". {field.details}" if field.details else ""
            label = f"`{name}`" + (" *rate*" if field.is_traced else "")
            lines.append(f"| {label} | {fast} | {paper if paper != fast else ''} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def _capitalize(text: str) -> str:
    return text if text.startswith("sac-") else text[0].upper() + text[1:]
