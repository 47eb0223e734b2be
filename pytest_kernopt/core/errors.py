"""The errors, sorted by who is at fault, which decides the exit code and what the memory learns.

`problem_at_fault` keeps the problem's own exceptions from counting against the candidate.
"""

import contextlib
import traceback
from collections.abc import Iterator

from pytest_kernopt.core.introspection import OUR_FOLDER

# These are pytest's exit codes, which the `kernopt` command shares.
KERNEL_FAILED, INTERRUPTED, USAGE_ERROR = 1, 2, 4

NOT_JUDGED = ", so the candidate was not judged"


class KernoptError(Exception):
    """An error whose message is complete, and is shown with no traceback."""


class CandidateError(KernoptError):
    """The candidate is at fault. The exit code is 1."""


class WrongResult(CandidateError, AssertionError):
    """The candidate's output differs from the reference's, or it fails another check."""


class StrayAccess(WrongResult):
    """A kernel went outside its tensors and faulted, which ruins the process's CUDA context."""


class BuildFailed(CandidateError):
    """The candidate's source does not compile or load."""


class NoLaunch(CandidateError):
    """A timed call put no work on the GPU."""


class DeviceFault(RuntimeError):
    """A kernel faulted, which ruins the process's CUDA context. Its traceback is shown."""


class SetupError(KernoptError):
    """The command, the problem or the machine is at fault. The exit code is 4."""


class TooLarge(SetupError):
    """A shape's inputs do not fit in memory."""


class NeedsGpu(BaseException):
    """The CPU cannot run this case, or would run it wrongly, so it is skipped.

    It is not an Exception, so that it gets past Triton's handlers and a candidate's own fallback.
    """


def root_cause(error: BaseException) -> BaseException:
    """Return the first exception in a chain of `raise ... from`."""
    return error if error.__cause__ is None else root_cause(error.__cause__)


@contextlib.contextmanager
def problem_at_fault(doing: str) -> Iterator[None]:
    """Turn an exception into a SetupError that shows the user's own frames."""
    try:
        yield
    except KernoptError:
        raise
    except SyntaxError as error:
        raise SetupError(f"{doing} failed: {describe_syntax_error(error)}") from None
    except Exception as error:
        raise SetupError(f"{doing} failed{NOT_JUDGED}: {describe_error(error)}") from error


def describe_error(error: Exception) -> str:
    """Return the error's message, followed by its frames but for ours and autograd's."""
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if not frame.filename.startswith(OUR_FOLDER)]
    outside = [frame for frame in outside if "/torch/autograd/" not in frame.filename]
    *details, cause = traceback.format_exception_only(error)
    return f"{cause.strip()}\n{''.join(traceback.format_list(outside) + details)}".rstrip()


def describe_syntax_error(error: SyntaxError) -> str:
    return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
