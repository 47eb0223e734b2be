"""Finds the line at which a call waits for the GPU."""

import functools
import importlib.util
import linecache
import os
import sys
import threading
import traceback
from types import FrameType

from pytest_kernopt.backends.nvidia.helper_kernels import HelperKernels, current_stream
from pytest_kernopt.core.introspection import OUR_FOLDER, is_users
from pytest_kernopt.core.text import one_line
from pytest_kernopt.harness.timing.measure import Action, Workload

# A slower call is not made once more, only for a note.
_QUICK_US = 100_000
_LEAST_HOLD_US = 20_000
_MAX_SOURCE = 80


def where_it_waits(helpers: HelperKernels, work: Workload, host_us: float) -> str | None:
    """Make a call while its stream is held, and return the line at which it stands still."""
    if host_us > _QUICK_US:
        return None
    work.prepare()
    # By then a call that is only slow to launch has returned.
    after_us = _LEAST_HOLD_US + 2 * host_us
    with helpers.holding():
        helpers.hold(current_stream(), after_us + _LEAST_HOLD_US)
        return line_reached(work.call, after_us / 1e6)


def line_reached(call: Action, after_s: float) -> str | None:
    """Make a call, and return the line that it is at after this long, unless it has returned."""
    found: list[str | None] = [None]
    caller, own_frame = threading.get_ident(), sys._getframe()

    def look() -> None:
        stacks = {ident: _stack(top, own_frame) for ident, top in sys._current_frames().items()}
        # A backward pass runs in a thread of autograd's, for which the caller's thread waits.
        autograds = [own for own in stacks.values() if own and _is_autograds(own[-1])]
        frames = (frame for stack in (*autograds, stacks[caller]) for frame in stack)
        found[0] = next((_describe(frame) for frame in frames if _is_telling(frame)), None)

    timer = threading.Timer(after_s, look)
    timer.start()
    try:
        call()
        return found[0]
    finally:
        timer.cancel()
        timer.join()


def _stack(top: FrameType, end: FrameType) -> list[FrameType]:
    """Return a thread's frames from the innermost, up to `end` if it has that."""
    frames = [frame for frame, _ in traceback.walk_stack(top)]
    return frames[: frames.index(end)] if end in frames else frames


def _is_autograds(frame: FrameType) -> bool:
    return frame.f_code.co_filename.endswith("torch/autograd/function.py")


def _is_telling(frame: FrameType) -> bool:
    """Return whether a frame is a kernel author's, in the user's file or in a library."""
    file = frame.f_code.co_filename
    return (is_users(file) or "-packages/" in file) and not file.startswith(_untelling_folders())


@functools.cache
def _untelling_folders() -> tuple[str, ...]:
    """Return our folder, torch's and Triton's, in which every wait looks the same."""
    specs = filter(None, map(importlib.util.find_spec, ("torch", "triton")))
    folders = (OUR_FOLDER, *(os.path.dirname(str(spec.origin)) for spec in specs))
    return tuple(f"{folder}/" for folder in folders)


def _describe(frame: FrameType) -> str:
    file, line = frame.f_code.co_filename, frame.f_lineno
    source = one_line(linecache.getline(file, line), _MAX_SOURCE)
    return f"{os.path.basename(file)}:{line}" + (f": {source}" if source else "")
