"""Keeping the problem's faults off the candidate's record."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from pathlib import Path

from pytest_kernopt.base.errors import KernoptError, SetupError

__tracebackhide__ = True

_OUR_FOLDER = str(Path(__file__).parents[1])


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
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(_OUR_FOLDER)
        ]
        cause = traceback.format_exception_only(error)
        raise SetupError(
            f"{doing} failed, so the candidate was not judged: {cause[-1].strip()}\n"
            + "".join(traceback.format_list(frames) + cause[:-1]).rstrip()
        ) from error


def describe_syntax_error(error: SyntaxError) -> str:
    return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
