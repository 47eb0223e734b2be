"""Plain torch, which is what any other candidate counts as."""

from pathlib import Path

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class Torch(Language):
    name = "torch"
    order = 1000

    def recognises(self, path: Path, sources: Sources) -> bool:
        return True
