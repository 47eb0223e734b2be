"""Numba's CUDA target."""

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class Numba(Language):
    name = "numba"
    order = 2020
    how_to_get_lines = "pass lineinfo=True to cuda.jit, and no cache=True"

    def wrote(self, kernel: str, sources: Sources) -> bool:
        return "numba" in sources.imports
