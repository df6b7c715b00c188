"""A job's output file, which is also its only state for resuming. docs/batch.md describes the format."""

import codecs
import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import msgspec

from fastdeploy_dp.client.api import RequestOutcome, RowError, RowResponse
from fastdeploy_dp.errors import ConfigError, OperationError

FORMAT = 1
SYNC_INTERVAL = 5.0
_ID = re.compile(r"batch_req_v1_[0-9a-f]{16}")
_ROW_START = b'{"id":"batch_req_v1_'
_VERSION = re.compile(rb'"id": ?"batch_req_v(\d{1,9})_')
_MAX_ROW_BYTES = 1 << 30


class OutputRow(msgspec.Struct, frozen=True):
    id: str
    custom_id: str
    response: RowResponse | None
    error: RowError | None

    @property
    def outcome(self) -> RequestOutcome:
        return RequestOutcome(self.response, self.error)

    @property
    def fingerprint(self) -> int:
        return int(self.id[-16:], 16)


_decode_row = msgspec.json.Decoder(OutputRow).decode


class OutputFile:
    """Holds an exclusive lock on the file until `close`. Methods raise ConfigError or OperationError."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._real_path = Path(os.path.realpath(path))
        if os.path.exists(path) and not os.path.isfile(path):
            raise ConfigError(f"{path} is not a regular file; give -o the name of a file")
        try:
            self._file = self._open_locked(self._real_path)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}; choose another -o") from None
        self._valid_bytes = 0  # the offset up to which the file has been read and found intact
        self._synced = time.monotonic()

    def rows(self) -> Iterator[tuple[int, OutputRow]]:
        """Yields each row with its line number. Skips a last row that was only partly written."""
        return ((number, row) for number, _, row in self._read())

    def drop_partial_row(self) -> None:
        """Truncates a partly written last row. Call it only after reading `rows` to the end."""
        with self._writing():
            if os.fstat(self._file.fileno()).st_size > self._valid_bytes:
                self._file.truncate(self._valid_bytes)
            if self._valid_bytes and os.pread(self._file.fileno(), 1, self._valid_bytes - 1) != b"\n":
                self._file.write(b"\n")

    def keep_only(self, wanted: Callable[[OutputRow], bool]) -> None:
        """Removes all other rows. The file is replaced atomically, so a kill cannot leave it half written."""
        draft_path = self._real_path.with_name(f".{self._real_path.name}.draft")
        with self._writing():
            draft_path.unlink(missing_ok=True)
            draft = self._open_locked(draft_path)
            try:
                os.fchmod(draft.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))
                for _, line, row in self._read():
                    if wanted(row):
                        _write_all(draft, line + b"\n")
                os.fsync(draft.fileno())
                draft_path.replace(self._real_path)
            except BaseException:
                draft.close()
                draft_path.unlink(missing_ok=True)
                raise
            self._file.close()
            self._file = draft

    def append(self, custom_id: str, fingerprint: int, outcome: RequestOutcome) -> None:
        row = OutputRow(f"batch_req_v{FORMAT}_{fingerprint:016x}", custom_id, outcome.response, outcome.error)
        with self._writing():
            _write_all(self._file, msgspec.json.encode(row) + b"\n")
            if time.monotonic() - self._synced > SYNC_INTERVAL:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def close(self) -> None:
        with self._writing(), self._file:
            os.fsync(self._file.fileno())

    def mismatch_error(self, evidence: str) -> ConfigError:
        """The error for an output file that belongs to another input."""
        return ConfigError(
            f"{self.path} is not the output of this input: {evidence}. "
            "It was left as it is; choose another -o, or remove it to start over"
        )

    def _open_locked(self, path: Path) -> BinaryIO:
        file = path.open("a+b", buffering=0)
        try:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The previous lock holder may have replaced the file (see `keep_only`) after we opened it.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    return file
            raise OperationError(f"another batch command is writing {self.path}; wait for it, or stop it")
        except BaseException:
            file.close()
            raise

    def _read(self) -> Iterator[tuple[int, bytes, OutputRow]]:
        self._valid_bytes = 0
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number, raw in enumerate(iter(lambda: file.readline(_MAX_ROW_BYTES), b""), 1):
                if line := raw.removeprefix(codecs.BOM_UTF8).strip():
                    if row := _parse_row(line):
                        yield number, line, row
                    elif _is_partial_row(line, self._valid_bytes > 0) and not file.read(4096).strip():
                        return
                    else:
                        raise self._unreadable(number, line)
                self._valid_bytes += len(raw)

    def _unreadable(self, number: int, line: bytes) -> ConfigError:
        if (version := _VERSION.search(line)) and int(version[1]) > FORMAT:
            return ConfigError(f"{self.path} was written by a later release; upgrade to resume it")
        return self.mismatch_error(f"its line {number} was not written by this command")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OperationError(
                f"cannot write {self.path}: {error.strerror}; fix that, and run the command again to resume"
            ) from None


def _parse_row(line: bytes) -> OutputRow | None:
    try:
        row = _decode_row(line)
    except (ValueError, RecursionError):
        return None
    return row if _ID.fullmatch(row.id) else None


def _write_all(file: BinaryIO, data: bytes) -> None:
    while data:
        data = data[file.write(data) :]


def _is_partial_row(line: bytes, follows_rows: bool) -> bool:
    """Whether `line` is the start of a row. After a power cut, the unwritten part may read as NUL bytes."""
    start = line.rstrip(b"\0")[: len(_ROW_START)]
    return _ROW_START.startswith(start) and (bool(start) or follows_rows)
