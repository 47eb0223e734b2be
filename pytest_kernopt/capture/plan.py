"""What the command tells a program's processes, and what they report back through files."""

import json
import keyword
import os
from pathlib import Path
from typing import Any, Literal, TypeVar

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Record, from_plain, to_plain
from pytest_kernopt.problems.captured.calls import CapturedCall

Value = TypeVar("Value")

VARIABLE = "KERNOPT_CAPTURE"
# Each process leaves these files, with its id as their stem.
STARTED, NOTES, PROFILE, ERRORS = ".started", ".notes", ".profile", ".errors"
ORIGIN, SAMPLES, COUNTS = ".origin", ".samples", ".counts"
SWAPPED = ".swapped"
# In a timed run, each call of the target has a range of this name.
TARGET_RANGE = "kernopt:target"
MOST_KINDS = 256
_OPS = "torch.ops."


class Target(Record, frozen=True):
    """A function or a class in a module, or an op in a namespace of torch.ops."""

    module: str
    name: str

    @classmethod
    def parse(cls, text: str) -> "Target":
        """Read `package.module:name`, `script.py:name` or `aten::name`."""
        spelled = _OPS + text.replace("::", ":") if "::" in text else text
        module, _, name = spelled.partition(":")
        if module.endswith(".py"):
            module = Path(module).stem
        elif not all(map(str.isidentifier, module.split("."))):
            module = ""
        name = name.removesuffix(".forward")
        if not module or not name.isidentifier() or keyword.iskeyword(name):
            raise SetupError(
                f"{text!r:.100} names no function. Give package.module:name for a function or a "
                "module's class at a file's top level, or an op as in aten::silu."
            )
        return cls(module, name)

    @property
    def namespace(self) -> str | None:
        """The op's namespace, or None if it is no op."""
        return self.module.removeprefix(_OPS) if self.module.startswith(_OPS) else None

    def __str__(self) -> str:
        return f"{self.namespace}::{self.name}" if self.namespace else f"{self.module}:{self.name}"


class Plan(Record, frozen=True):
    """What to do in a program. With a `candidate`, that runs in the target's place."""

    task: Literal["rank", "record", "compare", "time"]
    folder: str
    target: Target | None = None
    candidate: str | None = None
    # Recorded values go into this folder, up to this size.
    values_folder: str = ""
    max_bytes: int = 0

    def own_file(self, suffix: str) -> Path:
        return Path(self.folder, f"{os.getpid()}{suffix}")

    def files(self, suffix: str) -> list[Path]:
        """Return this file of every process that has one."""
        return sorted(Path(self.folder).glob(f"*{suffix}"))


class Origin(Record, frozen=True):
    """Where a target came from, and how it is called."""

    # It is "__main__" for the program's script, and None for an op whose module is not known.
    module: str | None
    script: str | None
    is_class: bool
    parameters: str
    arguments: str
    # The program's own modules were found in these folders.
    paths: list[str]


class Recorded(Record, frozen=True):
    """A sample of one kind of call. `slot` is the place of its count in the process's file."""

    slot: int
    key: str
    call: CapturedCall
    names: list[str]


class Row(Record, frozen=True):
    """The device time of a module's class or an op on one shape, with its backward pass."""

    is_module: bool
    name: str
    shape: str
    # It is None if `kernopt capture` cannot record it.
    target: str | None
    calls: int
    time_us: float
    least_us: float


class Profile(Record, frozen=True):
    """Where one process's device time went."""

    device: str
    total_us: float
    rows: list[Row]
    # These count the calls of the outermost module.
    steps_left_out: int
    steps: int
    is_whole: bool


class CallError(Record, frozen=True):
    """How far one result of a real call is from the original's."""

    name: str
    call: int
    # This is the L2 norm of the difference, as a share of the original's.
    relative: float
    largest: float
    misfit: str | None = None


def as_line(record: Any) -> bytes:
    """Return a record as one line of JSON. Python's encoder keeps infinities."""
    return json.dumps(to_plain(record)).encode() + b"\n"


def append(path: Path, record: Any) -> None:
    with path.open("ab") as file:
        file.write(as_line(record))


def read_lines(path: Path, kind: type[Value]) -> list[Value]:
    """Return a file's records. A last line that a crash has cut short is left out."""
    return [from_plain(kind, json.loads(line)) for line in path.read_bytes().split(b"\n")[:-1]]
