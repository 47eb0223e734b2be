"""Keeping the problem's faults off the candidate's record."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator

from pytest_kernopt.core.errors import KernoptError, SetupError
from pytest_kernopt.core.introspection import OUR_FOLDER

__tracebackhide__ = True

NOT_JUDGED = ", so the candidate was not judged"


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
    """Its message, then the frames that are not this package's."""
    frames = traceback.extract_tb(error.__traceback__)
    shown = traceback.format_list([f for f in frames if not f.filename.startswith(OUR_FOLDER)])
    *details, cause = traceback.format_exception_only(error)
    return f"{cause.strip()}\n{''.join(shown + details)}".rstrip()


def describe_syntax_error(error: SyntaxError) -> str:
    return f"{error.filename}, line {error.lineno}: {type(error).__name__}: {error.msg}"
