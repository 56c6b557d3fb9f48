"""Compile the training program for an H100 without a GPU, and count its launches, host syncs and memory.

The counts come from XLA's dump. Nothing is executed, and matrix multiplications are not autotuned.
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
from fractions import Fraction
from pathlib import Path
from typing import Any

import thunks

from mjx_rwtq.cli import train
from mjx_rwtq.errors import InputError
from mjx_rwtq.training.request import TrainRequest


def analyze_program(request: TrainRequest, dump_directory: Path) -> dict[str, Any]:
    import h100

    from mjx_rwtq.runtime import hardware
    from mjx_rwtq.training.builder import TrainerBuilder

    with hardware.compile_only_device(h100.make_devices(request.placement.devices or 1)[0]):
        builder = TrainerBuilder(request)
        settings, executor = builder.settings, builder.build_executor()
        memory = executor.chunk.memory_analysis()

    if settings.is_off_policy:
        rounds = settings.rounds_per_iteration
        updates = rounds * settings.updates_per_round
    else:
        rounds = updates = Fraction(settings.epochs * settings.minibatches)
    iteration = thunks.IterationCost(thunks.read_dump(dump_directory), rounds)
    backend = executor.loop.backend
    assembly = h100.assemble_ptx(backend.step.code) if backend.name == "fused" else None
    state_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "physics": backend.name,
        "updates_per_iteration": _to_number(updates),
        "launches_per_update": _to_number(iteration.updates.launches / updates),
        "launches_per_iteration": _to_number((iteration.inside + iteration.between).launches),
        "host_syncs_per_iteration": _to_number(iteration.inside.syncs),
        "host_syncs_between_iterations": iteration.between.syncs,
        "loops_counted_once": iteration.dynamic_loop_count,
        "ptxas_seconds": assembly and round(assembly.seconds, 2),
        "spill_bytes": assembly and assembly.spill_bytes,
        "stack_bytes": assembly and assembly.stack_bytes,
        "memory_bytes": state_bytes + memory.temp_size_in_bytes,
    }


def _to_number(value: Fraction | int) -> float:
    return int(value) if value == int(value) else round(float(value), 2)


def main() -> int:
    parser = argparse.ArgumentParser(
        "scripts/gpu_plan",
        description=__doc__,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument("--json", action="store_true", default=False, help="print one JSON object")
    parser.add_argument(
        "--dump", metavar="DIR", type=Path, default=None, help="keep XLA's dump in a subdirectory of DIR"
    )
    dump_root = parser.parse_known_args()[0].dump
    if dump_root:
        dump_root.mkdir(parents=True, exist_ok=True)
    directory = (
        contextlib.nullcontext(tempfile.mkdtemp(dir=dump_root))
        if dump_root
        else tempfile.TemporaryDirectory()
    )
    try:
        with directory as dump_directory:
            # JAX reads these at import. The compilation cache is off because a cached program is not dumped.
            flags = os.environ.get("XLA_FLAGS", "")
            flags += f" --xla_dump_to={dump_directory} --xla_dump_hlo_module_re=chunk"
            os.environ.update(JAX_PLATFORMS="cpu", JAX_ENABLE_COMPILATION_CACHE="false", XLA_FLAGS=flags)
            parser.add_argument("-h", "--help", action="help", help="show this help message and exit")
            train.add_arguments(parser, sys.argv[1:])
            options = vars(parser.parse_args())
            as_json, *_ = [options.pop(name, None) for name in ("json", "dump", "quiet", "print_config")]
            with contextlib.redirect_stdout(sys.stderr):
                counts = analyze_program(train.parse_request(**options), Path(dump_directory))
    except InputError as error:
        print("error:", error, file=sys.stderr)
        return 2
    table = (f"{name.replace('_', ' '):30} {value}" for name, value in counts.items() if value is not None)
    print(json.dumps(counts) if as_json else "\n".join(table))
    return 0


if __name__ == "__main__":
    sys.exit(main())
