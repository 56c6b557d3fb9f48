"""A seed's rows of metrics: `metrics.jsonl`, mirrored as TensorBoard events."""

import json
import logging
import os
import struct
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from mjx_rwtq.errors import InputError
from mjx_rwtq.runtime import files
from mjx_rwtq.storage.run_directory import SeedDirectory

_log = logging.getLogger(__name__)
_EVENT_FILE_PREFIX = "events.out.tfevents."
_HEADER_BYTES, _CHECKSUM_BYTES = 12, 4

Row = dict[str, Any]


def read_rows(path: Path) -> list[Row]:
    """Parse a `metrics.jsonl`. An unterminated last line is an unfinished write, and is ignored."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise InputError(f"{path} has a line that is not JSON ({error}); remove that line") from error


def _encode_row(row: Row) -> bytes:
    return json.dumps(row).encode() + b"\n"


class MetricsLog:
    """Continues the log from `resume_steps`. Later rows are deleted, since training produces them again."""

    def __init__(self, directory: SeedDirectory, resume_steps: int) -> None:
        self._path = directory.metrics_path
        self.rows = [row for row in read_rows(self._path) if row["steps"] <= resume_steps]
        directory.path.mkdir(parents=True, exist_ok=True)
        files.write_atomically(self._path, b"".join(map(_encode_row, self.rows)))
        self._tensorboard = TensorBoardLog(directory.tensorboard_path, self.rows)

    def append(self, row: Row) -> None:
        with self._path.open("ab") as file:
            file.write(_encode_row(row))
        self._tensorboard.append(row)
        self.rows.append(row)

    def sync(self) -> None:
        """Flush the rows to disk. Call it before saving a checkpoint that follows them."""
        files.fsync_path(self._path)


class TensorBoardLog:
    """Writes a new event file for each launch, since a running TensorBoard never rereads an old one.

    After a failed write it stops with a warning, and the next launch adds the missing rows.
    It does not use `SummaryWriter`, whose thread would hide the failure.
    """

    def __init__(self, directory: Path, rows: list[Row]) -> None:
        """Make the events match `rows`, with which the run resumes: delete later ones, add missing ones."""
        self._path: Path | None = None
        try:
            directory.mkdir(exist_ok=True)
            paths = _find_event_files(directory)
            max_step = rows[-1]["steps"] if rows else -1
            last_step = max((_truncate_events(path, max_step) for path in paths.values()), default=-1)
        except OSError as error:
            self._disable(error)
            return
        # TensorBoard reads the files in name order.
        self._path = directory / f"{_EVENT_FILE_PREFIX}{max(paths, default=-1) + 1:06}"
        # START makes a running TensorBoard discard the events that it has from this step on.
        restart = Event(wall_time=time.time(), step=last_step + 1, session_log=SessionLog(status="START"))
        missing = [_make_event(row) for row in rows if row["steps"] > last_step]
        self._write_events([Event(wall_time=time.time(), file_version="brain.Event:2"), restart, *missing])

    def append(self, row: Row) -> None:
        self._write_events([_make_event(row)])

    def _write_events(self, events: Iterable[Event]) -> None:
        if self._path is None:
            return
        try:
            with self._path.open("ab") as file:
                file.write(b"".join(_encode_record(event.SerializeToString()) for event in events))
        except OSError as error:
            self._disable(error)

    def _disable(self, error: OSError) -> None:
        self._path = None
        _log.warning("Logging to TensorBoard failed (%s). Training continues, with metrics.jsonl.", error)


def _find_event_files(directory: Path) -> dict[int, Path]:
    """Return the event files by number, except those of other writers, whose names include a host name."""
    suffixes = {path: path.name.removeprefix(_EVENT_FILE_PREFIX) for path in directory.glob("events.*")}
    return {int(suffix): path for path, suffix in suffixes.items() if suffix.isdecimal()}


def _make_event(row: Row) -> Event:
    values = [Summary.Value(tag=name, simple_value=value) for name, value in row.items() if name != "steps"]
    return Event(wall_time=time.time(), step=row["steps"], summary=Summary(value=values))


def _encode_record(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, payload))


def _truncate_events(path: Path, max_step: int) -> int:
    """Truncate at the first incomplete record or row after `max_step`. Return the last row's step."""
    content, offset, last_step = path.read_bytes(), 0, -1
    while offset < len(content):
        start = offset + _HEADER_BYTES
        payload = content[start : start + int.from_bytes(content[offset : offset + 8], "little")]
        end = start + len(payload) + _CHECKSUM_BYTES
        try:
            event = Event.FromString(payload)
        except DecodeError:
            break
        if not payload or end > len(content) or event.step > max_step + event.HasField("session_log"):
            break
        offset, last_step = end, event.step if event.HasField("summary") else last_step
    if offset < len(content):
        os.truncate(path, offset)
    return last_step
