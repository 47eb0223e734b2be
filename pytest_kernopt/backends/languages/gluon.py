"""Gluon, Triton's language with explicit layouts."""

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class Gluon(Language):
    name = "gluon"
    order = 2
    how_to_get_lines = "leave TRITON_DISABLE_LINE_INFO unset"

    def wrote(self, kernel: str, sources: Sources) -> bool:
        return "gluon" in sources.decorators_of(kernel)
