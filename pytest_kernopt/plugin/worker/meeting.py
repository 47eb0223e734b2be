"""What the controller says to the two workers that it times in turns, and what they answer."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Arrived:
    """A test has come to `benchmark()`, and waits."""

    case: str


@dataclass(frozen=True)
class WarmUp:
    # Today's autotune choices, for the kernels that have not changed.
    choices: dict[str, str]


@dataclass(frozen=True)
class Warm:
    choices: dict[str, str]
    timer: str
    # The shapes and dtypes of its tensors.
    inputs: str
    # The files of the functions, and of the Triton kernels, that one call ran.
    functions_in: frozenset[str]
    kernels_in: frozenset[str]
    # Those of the user's modules, whose constants it may have read.
    imported: frozenset[str]


@dataclass(frozen=True)
class Take:
    """Answered with the samples' median. The controller holds the device's lock meanwhile."""

    count: int


@dataclass(frozen=True)
class Taken:
    median_us: float


@dataclass(frozen=True)
class Failed:
    """In place of `Taken`. The test cannot go on to fail until the controller lets the lock go."""

    why: str


@dataclass(frozen=True)
class Leave:
    pass
