"""The built-in formats, one to a file. A `Format` in any module here is found by itself."""

import functools

from pytest_kernopt.core.introspection import subclasses_in
from pytest_kernopt.problems.format import Format


@functools.cache
def built_in_formats() -> list[type[Format]]:
    """Return the built-in formats in the order in which they are tried."""
    return sorted(subclasses_in(__name__, Format), key=lambda format: format.order)
