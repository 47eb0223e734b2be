"""Errors, sorted by who is at fault: that decides the exit code and what the memory learns."""

# pytest's exit codes, which the `kernopt` command shares.
KERNEL_FAILED, INTERRUPTED, USAGE_ERROR = 1, 2, 4


class KernoptError(Exception):
    """An error whose message is complete, and is shown with no traceback."""


class CandidateError(KernoptError):
    """The candidate is at fault. Exit code 1."""


class WrongResult(CandidateError, AssertionError):
    """The candidate's output differs from the reference's, or it fails another check."""


class StrayAccess(WrongResult):
    """A kernel went outside its tensors and faulted, which ruins the process's CUDA context."""


class BuildFailed(CandidateError):
    """The candidate's source does not compile or load."""


class NoLaunch(CandidateError):
    """A timed call put no work on the GPU."""


class DeviceFault(RuntimeError):
    """A kernel faulted, which ruins the process's CUDA context. Shown with its traceback."""


class SetupError(KernoptError):
    """The command, the problem or the machine is at fault. Exit code 4."""


class TooLarge(SetupError):
    """A shape's inputs do not fit in memory."""


class NeedsGpu(BaseException):
    """The CPU cannot run this case, or would run it wrongly, so it is skipped.

    Not an Exception, so that it gets past Triton's handlers and a candidate's own fallback.
    """


def root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else root_cause(error.__cause__)
