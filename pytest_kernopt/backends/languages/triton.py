"""Triton, in a Python file that imports it."""

from pathlib import Path

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class Triton(Language):
    name = "triton"
    order = 20
    suffixes = (".py", ".json")
    advice_folders = ("triton",)
    advice_tables = ("triton",)
    how_to_get_lines = "leave TRITON_DISABLE_LINE_INFO unset"
    official_sites = ("triton-lang.org",)
    templates = ("triton_kernel.py", "triton_reference.py")

    def recognises(self, path: Path, sources: Sources) -> bool:
        return path.suffix in self.suffixes and "triton" in sources.imports

    def wrote(self, kernel: str, sources: Sources) -> bool:
        return "triton" in sources.decorators_of(kernel)

    def needs(self, path: Path, sources: Sources) -> set[str]:
        return {"Triton"} if self.recognises(path, sources) else set()
