"""CUDA C++, in a .cu file or as an extension that torch builds."""

from pathlib import Path

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.core.sources import Sources


class Cuda(Language):
    name = "cuda"
    order = 30
    advice_folders = ("cuda",)
    advice_tables = ("cuda",)
    how_to_get_lines = "compile with -lineinfo"
    official_sites = ("docs.nvidia.com", "developer.nvidia.com")
    templates = ("cuda_kernel.cu", "solve_reference.py")

    def recognises(self, path: Path, sources: Sources) -> bool:
        return path.suffix == ".cu" or sources.builds_extension

    def wrote(self, kernel: str, sources: Sources) -> bool:
        return not sources.uses_cutlass and sources.file_with_cuda_kernel(kernel) is not None

    def needs(self, path: Path, sources: Sources) -> set[str]:
        if path.suffix == ".cu":
            return {"nvcc", "build target"}
        return {"ninja"} if sources.builds_extension and driver.is_installed() else set()
