"""Helion, which generates Triton code."""

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class Helion(Language):
    name = "helion"
    order = 1
    advice_tables = ("helion", "general")
    how_to_get_lines = "leave TRITON_DISABLE_LINE_INFO unset"

    def wrote(self, kernel: str, sources: Sources) -> bool:
        return kernel.startswith("_helion_")
