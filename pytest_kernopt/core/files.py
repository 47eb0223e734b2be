"""Reading users' files up to a limit, and storing records as versioned JSON.

A file is always replaced whole, and a stored file that cannot be read is never overwritten.
"""

import contextlib
import io
import json
import os
import shutil
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
import webencodings
from filelock import FileLock

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import from_plain, to_plain

Value = TypeVar("Value")

FORMAT_VERSION = 1
FOLDER_VARIABLE = "KERNOPT_LOCK_DIR"
MAX_BYTES = 256 << 20


def read_limited(path: Path, max_bytes: int) -> bytes:
    """Return a file's bytes. Raise SetupError if it is unreadable or over the limit."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise _unreadable(path, error) from None
    if len(content) > max_bytes:
        raise _too_large(path, max_bytes)
    return content


def read_text(path: Path, max_bytes: int) -> str:
    """Read a user's file, which is UTF-8 unless its byte order mark says otherwise."""
    return str(webencodings.decode(read_limited(path, max_bytes), "utf-8")[0])


def read_lines(path: Path, max_bytes: int) -> Iterator[str]:
    """Yield the lines of a user's file one by one, as `read_text` would decode them."""
    try:
        with path.open("rb") as file:
            encoding = webencodings.decode(file.peek(3)[:3], "utf-8")[1].name
            text, left = io.TextIOWrapper(file, encoding, "replace"), max_bytes
            while line := text.readline(left + 1):
                if (left := left - len(line)) < 0:
                    raise _too_large(path, max_bytes)
                yield line.removeprefix("\ufeff")
    except OSError as error:
        raise _unreadable(path, error) from None


def parse_json(text: str, kind: type[Value], where: object) -> Value:
    """Decode a user's JSON. The SetupError for another form names `where`, and the field."""
    try:
        return msgspec.convert(json.loads(text), kind)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{where}: {error}. Correct the JSON.") from None


def path_within(folder: Path, name: str, where: object) -> Path:
    """Return a path that a user's file gives. Raise SetupError if it leads out of the folder."""
    path = folder / name
    is_plain = name.isprintable() and not os.path.isabs(name) and ".." not in Path(name).parts
    if not is_plain or Path(os.path.realpath(folder)) not in Path(os.path.realpath(path)).parents:
        raise SetupError(
            f"{where}: the path {name!r:.200} is not inside its folder. "
            "Give a relative one, with no `..` and no link that leads out."
        )
    return path


def _unreadable(path: Path, error: OSError) -> SetupError:
    return SetupError(f"{path} cannot be read: {error.strerror}. Check the path.")


def _too_large(path: Path, max_bytes: int) -> SetupError:
    return SetupError(f"{path} is over the limit of {max_bytes >> 20} MiB. Is it the right file?")


def typed_path(text: str, base: Path) -> Path:
    """Return a path that the user typed as an absolute one, with `~` expanded and links kept."""
    return Path(os.path.abspath(base / os.path.expanduser(text)))


def read_record(path: Path, kind: type[Value]) -> Value:
    """Read a record that `write_record` stored."""
    data = read_versioned(path)
    with reporting_damage(path):
        return from_plain(kind, data)


def read_versioned(path: Path) -> dict[str, Any]:
    """Read a stored file as plain data, without its format version."""
    return parse_versioned(path, read_limited(path, MAX_BYTES))


def parse_versioned(path: Path, content: bytes) -> dict[str, Any]:
    """Return a stored file's fields. Raise SetupError unless this release can read its format."""
    with reporting_damage(path):
        data = json.loads(content)
    fields: dict[str, Any] = data if isinstance(data, dict) else {}
    version = fields.pop("format_version", None)
    if version == FORMAT_VERSION:
        return fields
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise SetupError(f"{path} has format {version}, from a later pytest-kernopt. Upgrade.")
    remedy = "Move it away, or name another."
    if "scopes" in fields and "version" in fields:
        remedy = "Move it away, then read it in with `kernopt memory import`."
    raise SetupError(f"{path} was not written by pytest-kernopt. {remedy}")


@contextlib.contextmanager
def reporting_damage(path: Path, where: str = "") -> Iterator[None]:
    """Turn an error in decoding the file's data into a SetupError that names the file."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SetupError(
            f"{path} is damaged ({where}{cause}). It was left as it is: repair it or move it away."
        ) from None


def record_text(record: object) -> str:
    """Return a record as JSON, with the format version."""
    data = {"format_version": FORMAT_VERSION, **to_plain(record)}
    return json.dumps(data, indent=1, ensure_ascii=False)


def write_record(path: Path, record: object) -> None:
    write_text(path, record_text(record) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def holds(path: Path, content: bytes) -> bool:
    """Return whether the file exists and has exactly this content."""
    return path.is_file() and path.read_bytes() == content


def write_bytes(path: Path, content: bytes) -> None:
    """Replace the file whole, so that no reader sees a part of it."""
    with _replacing(path) as file:
        file.write(content)


def copy_file(source: Path, path: Path) -> None:
    with source.open("rb") as original, _replacing(path) as file:
        shutil.copyfileobj(original, file)


def timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def lock(path: Path) -> FileLock:
    """Return a lock on the path between processes. It is released when its owner ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.with_name(f".{path.name}.lock"))


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yield a file that takes the path's place at the end of the block.

    Where two processes could write the file, the caller holds a lock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # It is new, or the file system has no modes.
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def machine_folder() -> Path:
    """Return the folder in which this machine's sessions meet, for locks and sockets."""
    # TMPDIR would not do, since it differs between the users and jobs that share a GPU.
    return Path(os.path.realpath(os.environ.get(FOLDER_VARIABLE) or "/tmp"))
