"""Chooses what to try for a finding: the advice of advice.yml that fits the kernel's code."""

import contextlib
from collections.abc import Iterator

from pytest_kernopt.backends.languages import languages
from pytest_kernopt.core.records import Change
from pytest_kernopt.profiling.advice.code import Code
from pytest_kernopt.profiling.advice.entries import advice_table, entry_name
from pytest_kernopt.profiling.advice.triton_settings import Step, next_settings

AT_LIMIT = "at_limit"
_LIBRARY, _ANY_FINDING = "library", "*"
_MOST = 3


def changes_for(finding: str, kind: str, language: str, code: Code) -> tuple[Change, ...]:
    """Return what to try, best first. A library's kernel is changed only through its caller."""
    is_own = not code.launch.is_library or finding == "unfused"
    tables = languages()[language].advice_tables if is_own else (_LIBRARY,)
    steps: list[Step] = []
    if tables[0] == "triton" and kind != AT_LIMIT:
        steps += next_settings(finding, code)
    # A kind's advice stands in for the finding's, and one table's for those after it.
    for key in (f"{finding}/{kind}", finding, _ANY_FINDING):
        found = (list(_fitting(advice_table()[name].get(key, {}), code)) for name in tables)
        if fitting := next(filter(None, found), None):
            steps += fitting
            break
    first: dict[str, str] = {}
    for tag, text in steps:
        first.setdefault(tag, text)
    return tuple(
        Change(tag, text, entry_name(tag, language) if is_own else "")
        for tag, text in first.items()
    )[:_MOST]


def _fitting(advice: dict[str, str], code: Code) -> Iterator[Step]:
    """Yield the advice whose conditions hold, and whose figures are known."""
    for key, text in advice.items():
        tag, _, conditions = key.partition(" if ")
        if all(
            (word.lstrip("!") in code.traits) != word.startswith("!") for word in conditions.split()
        ):
            with contextlib.suppress(KeyError):
                yield tag, text.format_map(code.figures)
