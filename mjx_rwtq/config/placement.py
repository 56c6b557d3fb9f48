"""The devices and processes of one launch. They are not stored, so a run can resume anywhere."""

from dataclasses import dataclass
from functools import partial

from mjx_rwtq.config.parsers import Field, IntegerParser, parse_address, parse_bool
from mjx_rwtq.errors import InputError

_define_option = partial(Field, "devices and processes", None)
PLACEMENT_OPTIONS = {
    "devices": _define_option(
        IntegerParser(1, 2**16), "number of devices (default: one per seed, if the seeds divide evenly)"
    ),
    "distributed": _define_option(parse_bool, "join a multi-process run that SLURM or Open MPI started"),
    "coordinator": _define_option(parse_address, "join a multi-process run at its first process's address"),
    "processes": _define_option(IntegerParser(1, 2**16), "number of processes, with --coordinator"),
    "process_id": _define_option(IntegerParser(0, 2**16), "index of this process, from 0"),
}


@dataclass(frozen=True)
class Placement:
    devices: int | None = None
    distributed: bool = False
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None

    def __post_init__(self) -> None:
        explicit = self.coordinator, self.processes, self.process_id
        if not self.distributed and 0 < explicit.count(None) < len(explicit):
            raise InputError("--coordinator, --processes and --process-id go together; pass all three")
        if self.processes is not None and (self.process_id or 0) >= self.processes:
            raise InputError(f"process_id counts from 0, so it must be under {self.processes}")

    @property
    def is_multiprocess(self) -> bool:
        return self.distributed or self.coordinator is not None
