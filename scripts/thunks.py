"""Parse XLA's dump of a GPU program, and count the launches and host syncs of one training iteration.

A thunk is one step of the program: a kernel, a copy, a loop, a conditional or a CUDA graph of other thunks.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

_THUNK = re.compile(r"( *)(\d+): k(\w+)")
_PART = re.compile(r"\s*(condition|body|\w*branch\w*):")
_ANNOTATION = re.compile(r'profile_annotation: "(.*)"\s+thunk_id: (\d+)')
_INSTRUCTION = re.compile(r"^ *(?:ROOT )?%(\S+) = (.*)", re.MULTILINE)
_TRIP_COUNT = re.compile(r'"known_trip_count":\{"n":"(\d+)"')
_UPDATE_OP = re.compile(r'op_name="[^"]*\bupdate\b')
_HOST_CALL = re.compile(r'custom_call_target="[^"]*callback|is_host_transfer=true')
# These thunks contain or order other thunks, and launch nothing themselves.
_NO_LAUNCH = re.compile(r"CommandBuffer|Sequential|Group|AsyncStart|DynamicSlice\w*|WaitForStreams|\w+Done")


@dataclass(frozen=True)
class LaunchCost:
    launches: Fraction | int = 0
    syncs: Fraction | int = 0

    def __add__(self, other: "LaunchCost") -> "LaunchCost":
        return LaunchCost(self.launches + other.launches, self.syncs + other.syncs)

    def __mul__(self, factor: Fraction | int) -> "LaunchCost":
        return LaunchCost(self.launches * factor, self.syncs * factor)


@dataclass
class Thunk:
    kind: str
    name: str = ""
    instruction: str = ""  # Its line of the optimized HLO.
    is_in_graph: bool = False
    # A loop's condition and body, a conditional's branches, or any other thunk's children.
    parts: list[list["Thunk"]] = field(default_factory=list)

    def walk(self) -> Iterator["Thunk"]:
        yield self
        for part in self.parts:
            for thunk in part:
                yield from thunk.walk()

    @property
    def has_update(self) -> bool:
        return any(_UPDATE_OP.search(thunk.instruction) for thunk in self.walk())

    @property
    def known_trip_count(self) -> int | None:
        return int(match[1]) if (match := _TRIP_COUNT.search(self.instruction)) else None

    @property
    def predicate_cost(self) -> LaunchCost:
        """The cost of reading a predicate: one launch, plus a host sync outside a CUDA graph."""
        return LaunchCost(1, int(not self.is_in_graph))


def read_dump(directory: Path) -> Thunk:
    """Parse the last program that XLA dumped to `directory`."""
    sequence = max(directory.glob("*.thunk_sequence.txt"))
    module = sequence.name.removesuffix("thunk_sequence.txt")
    final = next(directory.glob(f"{module}thunk_sequence_after_thunk_passes.txt"), sequence)
    metadata, hlo = (
        directory / f"{module}thunk_metadata.txt",
        next(directory.glob(f"{module}*after_optimizations.txt")),
    )
    return parse_dump(final.read_text(), metadata.read_text(), hlo.read_text())


def parse_dump(sequence: str, metadata: str, hlo: str) -> Thunk:
    names = {int(number): name for name, number in _ANNOTATION.findall(metadata)}
    instructions = dict(_INSTRUCTION.findall(hlo))
    program = Thunk("Sequential")
    ancestors = [(-1, program)]  # (indent, thunk) pairs.
    starts_part = False
    for line in sequence.splitlines():
        if _PART.match(line):
            starts_part = True
        elif match := _THUNK.match(line):
            indent, name = len(match[1]), names.get(int(match[2]), "")
            ancestors = [entry for entry in ancestors if entry[0] < indent]
            parent = ancestors[-1][1]
            is_in_graph = parent.is_in_graph or parent.kind == "CommandBuffer"
            thunk = Thunk(match[3], name, instructions.get(name, ""), is_in_graph)
            if starts_part or not parent.parts:
                parent.parts.append([])
            parent.parts[-1].append(thunk)
            ancestors.append((indent, thunk))
            starts_part = False
    return program


class IterationCost:
    """One iteration of the chunk's loop after warm-up. A dynamic update loop runs `rounds` times."""

    def __init__(self, program: Thunk, rounds: Fraction) -> None:
        self._rounds = rounds
        self.loop = next(thunk for thunk in program.walk() if thunk.kind == "While" and thunk.has_update)
        self._steps = _flatten_graphs(self.loop.parts[-1])

    @property
    def inside(self) -> LaunchCost:
        return self._sum_costs(self._steps)

    @property
    def between(self) -> LaunchCost:
        """The cost of the condition of the chunk's loop."""
        return self._compute_condition_cost(self.loop)

    @property
    def updates(self) -> LaunchCost:
        """The cost of the update loops with their conditions and copies, or else of first to last update."""
        update_indices = [index for index, thunk in enumerate(self._steps) if thunk.has_update]
        loops = [
            self._steps[index]
            for index in update_indices
            if self._steps[index].kind in ("While", "Conditional")
        ]
        return self._sum_costs(loops or self._steps[update_indices[0] : update_indices[-1] + 1])

    @property
    def dynamic_loop_count(self) -> int:
        """The number of loops with a dynamic trip count, such as plain MJX's solver. Each counts once."""
        thunks = (thunk for step in self._steps for thunk in step.walk())
        return sum(
            loop.kind == "While" and loop.known_trip_count is None and not loop.has_update for loop in thunks
        )

    def _sum_costs(self, thunks: list[Thunk]) -> LaunchCost:
        return sum(map(self._compute_cost, thunks), LaunchCost())

    def _compute_cost(self, thunk: Thunk) -> LaunchCost:
        if thunk.kind == "While":
            trip_count = thunk.known_trip_count or (self._rounds if thunk.has_update else 1)
            return self._sum_costs(thunk.parts[-1]) * trip_count + self._compute_condition_cost(thunk) * (
                trip_count + 1
            )
        parts = [self._sum_costs(part) for part in thunk.parts]
        if thunk.kind == "Conditional":
            return thunk.predicate_cost + LaunchCost(
                max(part.launches for part in parts), max(part.syncs for part in parts)
            )
        direct_cost = LaunchCost(
            int(not _NO_LAUNCH.fullmatch(thunk.kind)), int(bool(_HOST_CALL.search(thunk.instruction)))
        )
        return sum(parts, direct_cost)

    def _compute_condition_cost(self, loop: Thunk) -> LaunchCost:
        if loop.known_trip_count and not loop.is_in_graph:
            return LaunchCost()  # The host runs the loop counter.
        return sum(map(self._sum_costs, loop.parts[:-1]), loop.predicate_cost)


def _flatten_graphs(thunks: list[Thunk]) -> list[Thunk]:
    return [
        child for thunk in thunks for child in (thunk.parts[0] if thunk.kind == "CommandBuffer" else [thunk])
    ]
