"""The languages that kernels are written in, one to a file.

Those with a folder in the knowledge base are backends, which options name and runs record. The
others only decide whose advice a launch gets.
"""

import functools
from pathlib import Path
from typing import ClassVar

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.introspection import subclasses_in
from pytest_kernopt.core.sources import Sources


class Language:
    """A kernel language. A subclass in any module of this package is found by itself."""

    name: ClassVar[str]
    # Of the languages that recognise a file, the one with the lowest number takes it.
    order: ClassVar[int]
    # `--backend` may name it for files with these suffixes.
    suffixes: ClassVar[tuple[str, ...]] = (".py", ".cu", ".json")
    # These folders of the knowledge base apply, its own first. With none, no option names it.
    advice_folders: ClassVar[tuple[str, ...]] = ()
    # Its advice is in these tables of advice.yml, its own first.
    advice_tables: ClassVar[tuple[str, ...]] = ("general",)
    how_to_get_lines: ClassVar[str | None] = None
    official_sites: ClassVar[tuple[str, ...]] = ()
    # `kernopt init` copies these templates, the kernel's and then its reference's.
    templates: ClassVar[tuple[str, ...]] = ()

    def recognises(self, path: Path, sources: Sources) -> bool:
        """Return whether the candidate at `path` has this language as its backend."""
        return False

    def wrote(self, kernel: str, sources: Sources) -> bool:
        """Return whether a kernel that a Python file launched is in this language."""
        return False

    def needs(self, path: Path, sources: Sources) -> set[str]:
        """Return the preflight's names for the tools that such a candidate needs."""
        return set()


@functools.cache
def languages() -> dict[str, Language]:
    """Return every language by its name, in the order in which they are tried."""
    classes = sorted(subclasses_in(__name__, Language), key=lambda language: language.order)
    return {language.name: language() for language in classes}


def backend_names() -> tuple[str, ...]:
    """Return the names that `--backend` takes, in alphabetical order."""
    return tuple(sorted(name for name, language in languages().items() if language.advice_folders))


def language_of(kernel: str, sources: Sources) -> str | None:
    """Return the language of a kernel that a Python file launched. One file may mix several."""
    return next((name for name, one in languages().items() if one.wrote(kernel, sources)), None)


def backend_of(path: Path, sources: Sources, asked: str | None) -> str:
    """Return the name of a candidate's language, which is the `asked` one if that can fit."""
    if asked is None:
        return next(name for name, found in languages().items() if found.recognises(path, sources))
    if path.suffix not in languages()[asked].suffixes:
        raise SetupError(f"--backend={asked} does not fit {path}. Leave out --backend.")
    return asked
