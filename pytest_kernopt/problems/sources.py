"""What can be learned from Python files without running them."""

from __future__ import annotations

import ast
import codecs
import hashlib
import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_kernopt.base.errors import SetupError

_MAX_SOURCE_BYTES = 16 << 20
# A kernel can import a whole repository; the nearest files are the ones that matter.
_MAX_FILES = 200


@dataclass(frozen=True)
class Sources:
    """A file, first, and the local modules that it imports, by their paths relative to it."""

    files: dict[str, bytes]
    imports: frozenset[str]

    @property
    def hash(self) -> str:
        """The same under any name, line ending or BOM."""
        digest = hashlib.sha256()
        for content in self.files.values():
            digest.update(content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") + b"\0")
        return digest.hexdigest()[:16]


def read_limited(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise SetupError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if len(content) > max_bytes:
        raise SetupError(
            f"{path} is over the limit of {max_bytes >> 20} MiB. Is it the right file?"
        )
    return content


def read_source(path: Path) -> bytes:
    return read_limited(path, _MAX_SOURCE_BYTES)


def read_sources(path: Path) -> Sources:
    files: dict[str, bytes] = {}
    imports: set[str] = set()
    roots = list(dict.fromkeys([path.parent, package_root(path)]))
    pending = [path]
    while pending and len(files) < _MAX_FILES:
        file = pending.pop(0)
        if (name := os.path.relpath(file, path.parent)) not in files:
            files[name] = read_source(file)
            for level, parts in sorted(set(_imported(_parse(files[name])))):
                imports.update(parts[:1] if level == 0 else ())
                for root in file.parents[level - 1 : level] if level else roots:
                    pending += _module_files(root, parts)
    return Sources(files, frozenset(imports))


def package_root(path: Path) -> Path:
    """The folder above the packages that hold the file; its own folder if none does."""
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    return root


def parameters(path: Path, function: str) -> list[str] | None:
    """A top-level function's parameters. None if it is not defined here, or takes any name."""
    for node in reversed(_parse(read_source(path)).body):
        if isinstance(node, ast.FunctionDef) and node.name == function:
            names = [argument.arg for argument in node.args.args + node.args.kwonlyargs]
            return None if node.args.kwarg else names
    return None


def _parse(content: bytes) -> ast.Module:
    """A file that does not parse counts as empty here. Loading it reports the error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(content)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _imported(tree: ast.Module) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Each import's number of leading dots, and its dotted name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((0, tuple(alias.name.split("."))) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            yield from ((node.level, (*package, alias.name)) for alias in node.names)


def _module_files(root: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    for part in parts:
        yield from filter(Path.is_file, (root / f"{part}.py", root / part / "__init__.py"))
        root /= part
