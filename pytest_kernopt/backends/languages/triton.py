"""Triton, in a Python file that imports it."""

from pathlib import Path

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class Triton(Language):
    name = "triton"
    order = 20
    suffixes = (".py",)
    advice_folders = ("triton",)
    official_sites = ("triton-lang.org",)
    templates = ("triton_kernel.py", "triton_reference.py")

    def recognises(self, path: Path, sources: Sources) -> bool:
        return path.suffix == ".py" and "triton" in sources.imports

    def needs(self, path: Path, sources: Sources) -> set[str]:
        return {"Triton"} if self.recognises(path, sources) else set()
