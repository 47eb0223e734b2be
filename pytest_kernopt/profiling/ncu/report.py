"""Reads the launches of a report, which is an .ncu-rep, an .ncu-repz or an export as CSV.

ncu_report silently reads a cut .ncu-rep as having fewer launches, so this module also counts the
launches that the file declares.
"""

import importlib.util
import io
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import read_lines
from pytest_kernopt.core.records import from_plain
from pytest_kernopt.profiling.ncu import exports, raw_page, tool
from pytest_kernopt.profiling.ncu.metrics import MAX_LAUNCHES, WANTED, Launch

_MAX_CSV_BYTES, _MAX_REPORT_BYTES = 256 << 20, 4 << 30
_FEWER = "Profile fewer launches, with ncu's --kernel-name or --launch-count."
_EXPORT = "Give the .ncu-rep, or the output of `ncu --import REPORT --page raw --csv`."

_MAGIC = b"NVR\0"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # An .ncu-repz begins with this.
_KNOWN_VERSION = 7
_VERSION_FIELD, _RESULTS_FIELD, _PAYLOAD_SIZE_FIELD = 1, 2, 5
_VARINT, _BYTES = 0, 2


class NoLaunches(SetupError):
    """The report is in order, and empty."""


def read_report(path: Path, ncu_bin: str | None = None) -> list[Launch]:
    """Return the report's launches in order. There is at least one."""
    if (declared := _declared_launches(path)) is None:
        launches = _read_csv(path)
    else:
        _refuse_too_many(path, declared)
        if len(launches := _read_binary(path, ncu_bin)) < declared:
            raise _damaged(path)
    if not launches:
        raise NoLaunches(f"{path} holds no launch. See that ncu's filters match a kernel.")
    if not any(launch.values for launch in launches):
        raise SetupError(f"{path} has no value that can be used. Profile with `--set full`.")
    return launches


def _declared_launches(path: Path) -> int | None:
    """Return how many launches the file declares.

    This is None unless it is one of ncu's own files, and 0 if such a file does not say.
    """
    try:
        if path.is_fifo():
            return None  # It can be read only once.
        with path.open("rb") as file:
            if not (start := file.read(len(_MAGIC))):
                raise SetupError(f"{path} is empty. Profile again, and look for ncu's errors.")
            if start not in (_MAGIC, _ZSTD_MAGIC):
                return None
            if start == _ZSTD_MAGIC and path.suffix != ".ncu-repz":
                raise SetupError(
                    f"{path} is compressed, and NVIDIA's readers go by a file's name. "
                    "If it is a report, have its name end in .ncu-repz."
                )
            if path.stat().st_size > _MAX_REPORT_BYTES:
                raise SetupError(f"{path} is over {_MAX_REPORT_BYTES >> 30} GiB. {_FEWER}")
            return _count_launches(file) if start == _MAGIC else 0
    except ValueError:
        raise _damaged(path) from None
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}. Check the path.") from None


def _damaged(path: Path) -> SetupError:
    return SetupError(f"{path} is cut short or damaged. Copy it, or profile, again.")


def _read_csv(path: Path) -> list[Launch]:
    try:
        return exports.parse(read_lines(path, _MAX_CSV_BYTES))
    except exports.TooManyLaunches:
        raise _too_many(path) from None
    except ValueError as error:
        why = "it is damaged, or no report" if path.suffix.startswith(".ncu-rep") else error
        raise SetupError(f"{path} cannot be analysed: {why}. {_EXPORT}") from None


def _read_binary(path: Path, ncu_bin: str | None) -> list[Launch]:
    try:
        ncu = tool.find_ncu(ncu_bin)
    except SetupError:
        if ncu_bin is not None:
            raise
        ncu = None
    readers = list(_module_folders(ncu))
    for folder in readers:  # A reader that is older than the report may read nothing of it.
        if launches := _extract(path, folder):
            return launches
    if ncu is not None:
        try:
            return exports.parse(io.StringIO(tool.export_page(ncu, path, *raw_page.OPTIONS)))
        except exports.TooManyLaunches:
            raise _too_many(path) from None
        except ValueError:
            return []
    if readers:
        raise SetupError(
            f"ncu_report reads no launch from {path}. It is empty or damaged, or needs "
            "`pip install --upgrade ncu-report`."
        )
    raise SetupError(
        f"{path} takes NVIDIA's reader, and neither ncu nor its ncu_report module is here. Run "
        "`pip install ncu-report`, or export the report with `ncu --import FILE --page raw --csv`."
    )


def _module_folders(ncu: str | None) -> Iterator[tuple[str, ...]]:
    """Yield what to put on sys.path for each copy of ncu_report."""
    if importlib.util.find_spec("ncu_report"):
        yield ()
    if ncu is not None:
        yield from ((str(folder),) for folder in tool.python_folders(ncu))


def _extract(path: Path, folder: tuple[str, ...]) -> list[Launch]:
    # With -c, the script's own folder stays off sys.path, and this takes the current one off.
    start = "import runpy, sys; del sys.path[0]; runpy.run_path(sys.argv.pop(1), None, '__main__')"
    script = [sys.executable, "-c", start, str(Path(__file__).with_name("extract.py"))]
    arguments = [str(path.absolute()), WANTED.pattern, str(MAX_LAUNCHES), *folder]
    try:
        done = subprocess.run(
            [*script, *arguments], capture_output=True, timeout=tool.READ_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"reading {path} takes too long. {_FEWER}") from None
    if done.returncode != 0:
        return []
    extracted = json.loads(done.stdout.splitlines()[-1])
    _refuse_too_many(path, extracted["count"])
    try:
        return [from_plain(Launch, launch) for launch in extracted["launches"]]
    except ValueError:  # The report's table of strings has lost a name.
        raise _damaged(path) from None


def _refuse_too_many(path: Path, count: int) -> None:
    if count > MAX_LAUNCHES:
        raise _too_many(path, f"{count:,}")


def _too_many(path: Path, count: str = "too many") -> SetupError:
    return SetupError(f"{path} has {count} launches; the limit is {MAX_LAUNCHES:,}. {_FEWER}")


def _count_launches(file: BinaryIO) -> int:
    """Count an .ncu-rep's launches, or return 0 if its version is not known here.

    After the magic number come a file header and then blocks. A block's header gives the size of
    the payload that follows it. This raises ValueError if the file is not whole.
    """
    size, launches = file.seek(0, os.SEEK_END), 0
    file.seek(len(_MAGIC))
    if _read_header(file, size).get(_VERSION_FIELD, _KNOWN_VERSION) != _KNOWN_VERSION:
        return 0
    while file.tell() < size:
        block = _read_header(file, size)
        launches += block.get(_RESULTS_FIELD, 0)
        file.seek(min(size, block.get(_PAYLOAD_SIZE_FIELD, 0)), os.SEEK_CUR)
    if file.tell() != size:
        raise ValueError
    return launches


def _read_header(file: BinaryIO, size: int) -> dict[int, int]:
    """Return the integer fields of a header, which is a protobuf message behind its length."""
    length = int.from_bytes(file.read(4), "little")
    end, fields = file.tell() + length, {}
    if not length or end > size:
        raise ValueError
    while file.tell() < end:
        number, kind = divmod(_read_varint(file), 8)
        if kind == _VARINT:
            fields[number] = _read_varint(file)
        elif kind == _BYTES:
            file.seek(min(size, _read_varint(file)), os.SEEK_CUR)
        else:
            raise ValueError
    if file.tell() != end:
        raise ValueError
    return fields


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError
