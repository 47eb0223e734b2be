"""A candidate's or a reference's file, with the local files that it imports or includes."""

from __future__ import annotations

import ast
import codecs
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_kernopt.core import cpp_text, native_paths, outline
from pytest_kernopt.core.reading import read_limited

_MAX_SOURCE_BYTES = 16 << 20
# A kernel can import a whole repository; the nearest files are the ones that matter.
_MAX_FILES = 200


@dataclass(frozen=True)
class Sources:
    """A file, first, and the local files that it needs, by their paths relative to it."""

    files: dict[str, bytes]
    # The first part of each name that they import or include.
    imports: frozenset[str]
    # The folders down to the file, as far up as its packages and the other files reach.
    folders: tuple[str, ...] = ()
    package_depth: int = 0

    @property
    def uses_cutlass(self) -> bool:
        return bool(self.imports & {"cutlass", "cute"})

    @property
    def builds_extension(self) -> bool:
        return any(b"cpp_extension" in content for content in self.files.values())

    @property
    def depends_on_current_folder(self) -> bool:
        """For its native files. A copy would then build the original's."""
        python = [code for name, code in self.files.items() if name.endswith(".py")]
        if len(python) in (0, len(self.files)):
            return False
        trees = filter(None, map(outline.parse, python))
        has_no_anchor = not any(b"__file__" in code for code in python)
        return has_no_anchor or any(map(native_paths.opens_from_current_folder, trees))

    @property
    def hash(self) -> str:
        """The same under any name, line ending or BOM."""
        digest = hashlib.sha256()
        for content in self.files.values():
            digest.update(content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") + b"\0")
        return digest.hexdigest()[:16]


def read_source(path: Path) -> bytes:
    return read_limited(path, _MAX_SOURCE_BYTES)


def read_sources(path: Path) -> Sources:
    files: dict[str, bytes] = {}
    imports: set[str] = set()
    pending = [path]
    while pending and len(files) < _MAX_FILES:
        file = pending.pop(0)
        if (name := os.path.relpath(file, path.parent)) not in files:
            files[name] = read_source(file)
            is_native = path.suffix == ".cu" or file.suffix in native_paths.SUFFIXES
            needs = _included_files if is_native else _imported_files
            for first_part, local_files in needs(path, file, files[name]):
                imports |= {first_part} if is_native == (path.suffix == ".cu") else set()
                pending += local_files
    packages = len(path.parent.relative_to(package_root(path)).parts) if len(files) > 1 else 0
    depth = max(packages, *(Path(name).parts.count("..") for name in files))
    return Sources(files, frozenset(imports), path.parent.parts[-depth:] if depth else (), packages)


def read_outline(path: Path) -> outline.Outline:
    return outline.Outline(path, read_source(path))


def package_root(path: Path) -> Path:
    """The folder above the packages that hold the file; its own folder if none does."""
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    return root


def _included_files(main: Path, file: Path, content: bytes) -> Iterator[tuple[str, list[Path]]]:
    for name, is_quoted in cpp_text.includes(cpp_text.code_of(content)):
        places = (folder / name for folder in (file.parent, main.parent) if is_quoted)
        yield name.partition("/")[0], list(filter(os.path.isfile, places))[:1]


def _imported_files(main: Path, file: Path, content: bytes) -> Iterator[tuple[str, list[Path]]]:
    roots = list(dict.fromkeys([main.parent, package_root(main)]))
    tree = outline.parse(content) or ast.Module([], [])
    for level, parts in sorted(set(_imported(tree))):
        folders = file.parents[level - 1 : level] if level else roots
        yield "" if level else parts[0], [f for root in folders for f in _module_files(root, parts)]
        if level:
            yield "", list(filter(Path.is_file, (each / "__init__.py" for each in folders)))
    named = (file.parent / name for name in native_paths.named_in(tree))
    yield "", list(filter(os.path.isfile, named))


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
