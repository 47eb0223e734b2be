"""TileLang."""

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class TileLang(Language):
    name = "tilelang"
    order = 2010
    how_to_get_lines = "set TILELANG_EMIT_LINE_DIRECTIVES=1, with a recent TileLang"

    def wrote(self, kernel: str, sources: Sources) -> bool:
        return "tilelang" in sources.imports
