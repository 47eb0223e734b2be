"""The kernels that CuPy generates. A RawKernel is CUDA C++."""

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class CuPy(Language):
    name = "cupy"
    order = 2040

    def wrote(self, kernel: str, sources: Sources) -> bool:
        return "cupy" in sources.imports
