"""CUTLASS and CuTe, in C++ or from Python."""

from pathlib import Path

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class Cutlass(Language):
    name = "cutlass"
    order = 10
    advice_folders = ("cutlass", "cuda")
    advice_tables = ("cutlass", "cuda")
    how_to_get_lines = "compile with -lineinfo"
    official_sites = ("docs.nvidia.com", "developer.nvidia.com", "nvidia.github.io")
    templates = ("cutlass_kernel.cu", "solve_reference.py")

    def recognises(self, path: Path, sources: Sources) -> bool:
        return sources.uses_cutlass

    def needs(self, path: Path, sources: Sources) -> set[str]:
        return {"CUTLASS headers"} if path.suffix == ".cu" else set()
