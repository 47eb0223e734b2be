"""What can be learned from Python files without running them."""

from __future__ import annotations

import ast
import codecs
import hashlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_kernopt.base.errors import SetupError

_MAX_SOURCE_BYTES = 16 << 20


@dataclass(frozen=True)
class Sources:
    """A file, first, and the modules beside it that it imports, directly or not."""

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
    pending = [path]
    while pending:
        file = pending.pop(0)
        if file.name not in files:
            files[file.name] = read_source(file)
            names = sorted(set(_imported_names(_parse(files[file.name]))))
            imports.update(names)
            pending += filter(Path.is_file, (path.with_name(f"{name}.py") for name in names))
    return Sources(files, frozenset(imports))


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


def _imported_names(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
