"""The `train` command."""

import argparse
import contextlib
import dataclasses
import logging
import shlex
import sys
import time
from collections.abc import Sequence
from typing import Any

import rwtq_envs
from mjx_rwtq.api.training import resolve_settings, run_request
from mjx_rwtq.cli.commands import CommandResult
from mjx_rwtq.config import overrides, parsers, placement, reference_docs, toml_file
from mjx_rwtq.config.identifiers import Algorithm, parse_algorithm, strip_version
from mjx_rwtq.config.settings import FIELDS
from mjx_rwtq.runtime.console import format_with_error
from mjx_rwtq.training.progress import get_exit_code
from mjx_rwtq.training.request import TrainRequest

SUMMARY = "Train a policy. The same command with the same --run resumes the run."
_REQUEST_OPTIONS = "algo", "run", "config", "init_from"


def add_arguments(parser: argparse.ArgumentParser, arguments: Sequence[str] = ()) -> None:
    """Add the flags of the algorithm in `arguments`, with the defaults for its task and preset."""
    parser.usage = "%(prog)s TASK [options]"
    parser.epilog = "Defaults depend on the TASK, --algo and --preset: pass them with --help."
    request, identity = _parse_request_options(parser, arguments)
    defaults_by_device = (
        _load_task_defaults(identity["task"], identity.get("algo")) if identity and "task" in identity else {}
    )
    parser.set_defaults(request=request)
    parser.add_argument("task", metavar="TASK", nargs="?", help=FIELDS["task"].help)
    parser.add_argument(
        "--run", metavar="DIR", help="the run directory (default: a new one under checkpoints/)"
    )
    parser.add_argument("--config", metavar="FILE.toml", help="settings to start from; flags override them")
    parser.add_argument("--init-from", metavar="RUN", help="start a new run from this one's weights")
    parser.add_argument("--print-config", action="store_true", help="print what the run would use, and stop")
    parser.add_argument("--quiet", action="store_true", help="show only warnings and the result")
    fields = FIELDS | dict(request.algo.fields) | placement.PLACEMENT_OPTIONS
    titles = dict.fromkeys(field.group for field in fields.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, field in fields.items():
        group, help = groups[field.group], field.help
        if name == "options":
            group.add_argument("--option", dest=name, action="append", metavar="NAME=VALUE", help=help)
        elif name != "task":
            if identity is not None and name not in placement.PLACEMENT_OPTIONS:
                help += f" (default: {reference_docs.format_default(name, identity, defaults_by_device)})"
            options = _get_argument_format(name, field.parser)
            group.add_argument(_format_flag(name), help=help.replace("%", "%%"), **options)


def _parse_request_options(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[TrainRequest, dict[str, Any] | None]:
    """Return the initial request and, with `--help`, the task, algo and preset that select defaults."""
    pre_parser = type(parser)(parser.prog, add_help=False, allow_abbrev=False)
    for name in (*_REQUEST_OPTIONS, "preset"):
        pre_parser.add_argument(_format_flag(name))
    options, remaining = pre_parser.parse_known_args(arguments)
    with contextlib.redirect_stdout(sys.stderr):  # The algorithm's file may print.
        request = TrainRequest(*(getattr(options, name) for name in _REQUEST_OPTIONS))
    if not {"-h", "--help"} & set(remaining):
        return request, None
    built_in = {name.lower() for task in rwtq_envs.CATALOG for name in (task, strip_version(task))}
    task = next((argument for argument in remaining if argument.lower() in built_in), None)
    return request, overrides.parse_settings(
        {"task": task, "preset": options.preset, "algo": request.explicit_algo}
    )


def _load_task_defaults(name: str, algo: Algorithm | None) -> dict[str, Any]:
    from mjx_rwtq.training import task_defaults

    try:
        task = rwtq_envs.load(name)
    except ValueError:  # The task has a required option, so only its declared settings are known.
        declared = overrides.parse_settings(rwtq_envs.get_task_class(name).settings)
        return {"cpu": declared, "gpu": declared}
    return {device: task_defaults.compute_task_defaults(task, device, algo) for device in ("cpu", "gpu")}


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _get_argument_format(name: str, parser: parsers.Parser) -> dict[str, Any]:
    if parser is parsers.parse_bool:
        return {"action": "store_true" if name.startswith("no_") else argparse.BooleanOptionalAction}
    if isinstance(parser, parsers.LiteralParser):
        return {"metavar": "|".join(map(str, parser.options))}
    if isinstance(parser, parsers.ListParser) or parser is parsers.parse_widths:
        return {"metavar": "NAME,NAME" if name.endswith("_groups") else "N,N"}
    metavars = {parsers.parse_string: "NAME", parse_algorithm: "NAME", parsers.parse_address: "HOST:PORT"}
    return {"metavar": metavars.get(parser, "N")}


def parse_request(request: TrainRequest, **flags: Any) -> TrainRequest:
    return request.parse_flags({name: value for name, value in flags.items() if name not in _REQUEST_OPTIONS})


def run_train(quiet: bool = False, print_config: bool = False, **flags: Any) -> CommandResult:
    start_time = time.monotonic()
    if quiet:
        logging.getLogger("mjx_rwtq").setLevel(logging.WARNING)
    request = parse_request(**flags)
    if print_config:
        resolved = resolve_settings(request)
        return CommandResult(resolved.get_used_values(), toml_file.format_config(resolved).rstrip())
    result = run_request(request, None, quiet, start_time)
    directory = shlex.quote(str(result.run))
    lines = [
        f"{result.steps:,} steps in {result.train_seconds:.0f} s, start-up {result.startup_seconds:.0f} s."
    ]
    if result.best_return is not None:
        best_returns = (
            "none" if best is None else format_with_error(best, result.best_stderrs[seed])
            for seed, best in result.best_returns.items()
        )
        lines.append(f"Best return: {'; '.join(best_returns)}")
    if result.stop_signal:
        lines.append(f"Stopped by {result.stopped_by} and saved. To resume: mjx-rwtq train --run {directory}")
    else:
        lines.append(f"The run is in {directory}")
    return CommandResult(dataclasses.asdict(result), "\n".join(lines), get_exit_code(result.stopped_by))
