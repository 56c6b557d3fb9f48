"""The `mjx-rwtq` command: parsing, output and exit codes."""

import argparse
import contextlib
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from mjx_rwtq.cli import train
from mjx_rwtq.cli.commands import COMMANDS
from mjx_rwtq.config.overrides import normalize_key
from mjx_rwtq.config.renamed import RENAMES, make_rename_error
from mjx_rwtq.errors import InputError, RunError, make_unknown_name_error
from mjx_rwtq.runtime import machine, nvidia

_SUMMARIES = {"train": train.SUMMARY} | {name: command.summary for name, command in COMMANDS.items()}


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which the progress bar replaces to print above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        logging.StreamHandler(sys.stderr).handle(record)


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _ArgumentParser(prog="mjx-rwtq", description="Fast SAC-RWTQ training on MuJoCo MJX.")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _SUMMARIES.items():
        # Only explicit flags reach the API, so each default is defined once.
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        subparser.add_argument("--json", action="store_true", help="print one JSON object on standard output")
        if name in COMMANDS:
            COMMANDS[name].add_arguments(subparser)
        elif arguments and arguments[0] == name:
            train.add_arguments(subparser, arguments[1:])
    if arguments and not arguments[0].startswith("-") and arguments[0] not in _SUMMARIES:
        raise make_unknown_name_error("command", arguments[0], _SUMMARIES)
    options, extra = parser.parse_known_args(arguments)
    subparser = subparsers.choices[options.command]
    for argument in extra:
        if argument.startswith("--"):
            flag = argument.partition("=")[0]
            if options.command == "train" and (name := normalize_key(flag[2:])) in RENAMES:
                raise make_rename_error(name, as_flag=True)
            raise make_unknown_name_error("option", flag, subparser._option_string_actions)
    if extra:
        subparser.error(f"unexpected argument {extra[0]!r}")
    return options


@contextlib.contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Reserve standard output for the result, although libraries print from Python and from C."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def main(arguments: Sequence[str] | None = None) -> int:
    log = logging.getLogger("mjx_rwtq")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO)
    # Orbax would log tracebacks of errors that are reported in one line.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    nvidia.set_environment_defaults()
    try:
        machine.require_posix()
        machine.limit_xla_threads()
        options = vars(_parse_arguments(sys.argv[1:] if arguments is None else arguments))
        name, as_json = options.pop("command"), options.pop("json", False)
        with _redirect_stdout_to_stderr():
            result = train.run_train(**options) if name == "train" else COMMANDS[name].run(**options)
    except (InputError, RunError) as error:
        print("error:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(json.dumps(result.data, default=str) if as_json else result.text)
    return result.exit_code
