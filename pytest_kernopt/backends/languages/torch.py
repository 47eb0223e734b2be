"""Plain torch, which is what any other candidate counts as."""

import re
from pathlib import Path

from pytest_kernopt.backends.languages import Language
from pytest_kernopt.core.sources import Sources


class Torch(Language):
    name = "torch"
    order = 1000
    advice_tables = ("torch",)

    def recognises(self, path: Path, sources: Sources) -> bool:
        return True

    def wrote(self, kernel: str, sources: Sources) -> bool:
        """Take the kernels that torch.compile generates."""
        return bool(re.match("triton_(poi|red|per|tem|for|spl)_", kernel))
