"""The built-in checks, one to a file. A `Check` in any module here is found by itself."""

import functools

from pytest_kernopt.core.introspection import subclasses_in
from pytest_kernopt.harness.check import Check


@functools.cache
def built_in_checks() -> list[type[Check]]:
    """Return the built-in checks in their order. This imports torch."""
    return sorted(subclasses_in(__name__, Check), key=lambda check: check.order)
