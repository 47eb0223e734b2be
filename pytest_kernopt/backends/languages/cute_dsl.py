"""CUTLASS's Python DSL."""

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class CuteDsl(Language):
    name = "cute_dsl"
    order = 2000
    how_to_get_lines = "set CUTE_DSL_LINEINFO=1"

    def wrote(self, kernel: str, sources: Sources) -> bool:
        return sources.uses_cutlass and not sources.builds_extension
