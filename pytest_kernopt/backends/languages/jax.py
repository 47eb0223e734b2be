"""JAX, with its kernel language Pallas."""

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class Jax(Language):
    name = "jax"
    order = 2030
    how_to_get_lines = "Pallas's Triton back end writes none"

    def wrote(self, kernel: str, sources: Sources) -> bool:
        return "jax" in sources.imports
