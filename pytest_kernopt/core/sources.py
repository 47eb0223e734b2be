"""Reading a candidate's or a reference's source without running it.

`read_sources` gathers a file with the local files that it imports, includes or names, as a Python
file does for torch.utils.cpp_extension or NVRTC. `read_outline` tells what a Python file defines.
"""

import ast
import codecs
import hashlib
import importlib.util
import itertools
import os
import re
import symtable
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_kernopt.core import cpp_text
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import read_limited
from pytest_kernopt.core.solutions import Solution, read_solution

NATIVE_SUFFIXES = (".cu", ".cuh", ".cpp", ".cc", ".c", ".h", ".hpp", ".ptx")
_OPENERS = ("open", "load", "Path")

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)

_MAX_SOURCE_BYTES = 16 << 20
# A kernel can import a whole repository; the nearest files are the ones that matter.
_MAX_FILES = 200


def parse_python(content: bytes) -> ast.Module | None:
    """Return a file's syntax tree, or None if it does not parse. Loading it reports the error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(content)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


class Outline:
    """What a Python file defines at its top level.

    `definitions` names its functions and classes. `is_open` tells whether running the file could
    define names that its text does not show.
    """

    def __init__(self, path: Path, content: bytes) -> None:
        try:
            is_text = "\0" not in importlib.util.decode_source(content)
        except (SyntaxError, UnicodeError):
            is_text = False
        if not is_text:
            raise SetupError(f"{path} is not UTF-8 text, which Python needs. Save it as UTF-8.")
        tree = parse_python(content)
        self._nodes = list(_top_level(tree)) if tree else []
        self.definitions = [node.name for node in self._nodes if isinstance(node, _DEFINITIONS)]
        self._names = {*self.definitions, *_bound_names(self._nodes)}
        used = {node.id for node in self._nodes if isinstance(node, ast.Name)}
        self.is_open = tree is None or "*" in self._names or bool(used & {"globals", "exec"})

    def defines(self, *names: str) -> bool:
        return self._names.issuperset(names)

    def parameters(self, function: str) -> list[str] | None:
        """Return the names that a function takes, or None if it is missing or may take any."""
        for node in reversed(self._nodes):
            if isinstance(node, ast.FunctionDef) and node.name == function:
                names = [argument.arg for argument in node.args.args + node.args.kwonlyargs]
                if node.args.kwarg is None:
                    return names
                keys = _keys_read(node, node.args.kwarg.arg)
                return None if keys is None else list(dict.fromkeys(names + keys))
        return None

    def constants(self) -> list[str]:
        """Return the module's variables that are not plainly collections or objects."""
        names: list[str] = []
        for node in self._nodes:
            if not isinstance(node, (ast.Assign, ast.AnnAssign)):
                continue
            is_compound = isinstance(node.value, (ast.Tuple, ast.List, ast.Dict, ast.Call))
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if not (is_compound and isinstance(target, ast.Name)):
                    names += _bound_names(ast.walk(target))
        return list(dict.fromkeys(names))


def unbound_names(content: bytes) -> set[str]:
    """Return the global names that a Python file reads, and never binds at its top level."""
    try:
        top = symtable.symtable(importlib.util.decode_source(content), "", "exec")
    except (SyntaxError, ValueError):
        return set()  # Importing it will tell why.
    read, tables = set(), [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        read |= {one.get_name() for one in table.get_symbols() if one.is_global()}
    bound = {one.get_name() for one in top.get_symbols() if one.is_assigned() or one.is_imported()}
    return {name for name in read - bound if not name.startswith("__")}


def with_constants(tree: ast.Module, constants: dict[str, object]) -> ast.Module:
    """Set each constant right after the file does, so that what is derived from it follows."""
    body = []
    for statement in tree.body:
        body.append(statement)
        for name in constants.keys() & set(_bound_names(_top_level(statement))):
            (setting,) = ast.parse(f"{name} = {constants[name]!r}").body
            body.append(ast.increment_lineno(setting, statement.lineno - 1))
    return ast.Module(body, [])


def _top_level(root: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes in source order, without entering those that have their own scope."""
    pending = [root]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _SCOPES):
            pending += reversed(list(ast.iter_child_nodes(node)))


def _bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name


def _keys_read(function: ast.FunctionDef, mapping: str) -> list[str] | None:
    """Return the keys in `mapping["M"]` and `mapping.get("M")`, or None if it has other uses."""

    def is_mapping(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == mapping

    keys: list[ast.expr] = []
    for node in ast.walk(function):
        match node:
            case ast.Subscript(owner, key) if is_mapping(owner):
                keys.append(key)
            case ast.Call(ast.Attribute(owner, "get" | "pop"), [key, *_]) if is_mapping(owner):
                keys.append(key)
    names = [str(key.value) for key in keys if isinstance(key, ast.Constant)]
    return names if names and len(names) == sum(map(is_mapping, ast.walk(function))) else None


@dataclass(frozen=True)
class Sources:
    """A file, followed by the local files that it needs, by their paths relative to it."""

    files: dict[str, bytes]
    # These are the first parts of the names that the files import or include.
    imports: frozenset[str]
    # These lead down to the file, from as far up as its packages and the other files reach.
    folders: tuple[str, ...] = ()
    package_depth: int = 0
    # If set, the first file is a solution's JSON whose entry point is in C++.
    is_native_solution: bool = False

    @property
    def uses_cutlass(self) -> bool:
        return bool(self.imports & {"cutlass", "cute"})

    @property
    def builds_extension(self) -> bool:
        return self.is_native_solution or any(
            b"cpp_extension" in one for one in self.files.values()
        )

    def decorators_of(self, function: str) -> str:
        """Return the text of the decorators of the Python functions that have this name."""
        named = (code for code in self.files.values() if function.encode() in code)
        nodes = (node for tree in filter(None, map(parse_python, named)) for node in ast.walk(tree))
        found = (one for one in nodes if isinstance(one, ast.FunctionDef) and one.name == function)
        return " ".join(ast.unparse(each) for one in found for each in one.decorator_list)

    def file_with_cuda_kernel(self, kernel: str) -> str | None:
        """Return the file that defines this kernel in CUDA C++, be it in a Python string."""
        name = re.escape(kernel.partition("<")[0].rpartition("::")[2])
        pattern = re.compile(rf"__global__[^{{;]{{0,300}}\b{name}\s*\(".encode())
        return next((file for file, code in self.files.items() if pattern.search(code)), None)

    @property
    def depends_on_current_folder(self) -> bool:
        """Whether the Python code finds its native files through the current folder.

        A copy of the candidate would then build the original's files.
        """
        python = [code for name, code in self.files.items() if name.endswith(".py")]
        if not python or all(name.endswith((".py", ".json")) for name in self.files):
            return False
        trees = filter(None, map(parse_python, python))
        has_no_anchor = not any(b"__file__" in code for code in python)
        return has_no_anchor or any(map(_opens_from_current_folder, trees))

    @property
    def hash(self) -> str:
        """A hash of the contents, which is the same under any name, line ending or BOM."""
        digest = hashlib.sha256()
        for content in self.files.values():
            digest.update(content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n") + b"\0")
        return digest.hexdigest()[:16]


def read_source(path: Path) -> bytes:
    return read_limited(path, _MAX_SOURCE_BYTES)


def read_sources(path: Path) -> Sources:
    """Read a file and the local files that it needs, the nearest first."""
    if path.suffix == ".json":
        return _solutions_sources(path)
    files: dict[str, bytes] = {}
    imports: set[str] = set()
    pending = [path]
    while pending and len(files) < _MAX_FILES:
        file = pending.pop(0)
        if (name := os.path.relpath(file, path.parent)) not in files:
            files[name] = read_source(file)
            is_native = path.suffix == ".cu" or file.suffix in NATIVE_SUFFIXES
            needs = _included_files if is_native else _imported_files
            for first_part, local_files in needs(path, file, files[name]):
                if is_native == (path.suffix == ".cu"):
                    imports.add(first_part)
                pending += local_files
    packages = len(path.parent.relative_to(package_root(path)).parts) if len(files) > 1 else 0
    depth = max(packages, *(Path(name).parts.count("..") for name in files))
    return Sources(files, frozenset(imports), path.parent.parts[-depth:] if depth else (), packages)


def files_of_solution(path: Path, solution: Solution) -> dict[str, bytes]:
    """Return the files that a solution's JSON holds or names, by their paths."""
    files = {}
    for source in solution.sources:
        beside = path.parent / source.path
        is_held = source.content or (beside.name == "__init__.py" and not beside.exists())
        held = (source.content or "").encode(errors="replace")
        files[os.path.normpath(source.path)] = held if is_held else read_source(beside)
    return files


def _solutions_sources(path: Path) -> Sources:
    solution = read_solution(path)
    contents = files_of_solution(path, solution)
    imports = set()
    for name, content in contents.items():
        if name.endswith(".py"):
            imported = _imported(parse_python(content) or ast.Module([], []))
            imports |= {parts[0] for level, parts in imported if not level}
        else:
            included = cpp_text.includes(cpp_text.code_of(content))
            imports |= {name.partition("/")[0] for name, _ in included}
    beside = (os.path.normpath(source.path) for source in solution.sources if not source.content)
    files = {path.name: read_source(path), **{name: contents[name] for name in beside}}
    return Sources(files, frozenset(imports), is_native_solution=not solution.spec.is_python)


def read_outline(path: Path) -> Outline:
    return Outline(path, read_source(path))


def package_root(path: Path) -> Path:
    """Return the folder above the packages that hold the file, or its own folder if none does."""
    root = path.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    return root


def _included_files(main: Path, file: Path, content: bytes) -> Iterator[tuple[str, list[Path]]]:
    """Yield the first part of each included name, with the local file that it means, if any."""
    for name, is_quoted in cpp_text.includes(cpp_text.code_of(content)):
        places = (folder / name for folder in (file.parent, main.parent) if is_quoted)
        yield name.partition("/")[0], list(filter(os.path.isfile, places))[:1]


def _imported_files(main: Path, file: Path, content: bytes) -> Iterator[tuple[str, list[Path]]]:
    """Yield the first part of each imported name, with the local files that it means.

    The part is empty for a relative import, and for the native files that the code names.
    """
    roots = list(dict.fromkeys([main.parent, package_root(main)]))
    tree = parse_python(content) or ast.Module([], [])
    for level, parts in sorted(set(_imported(tree))):
        folders = file.parents[level - 1 : level] if level else roots
        modules = [module for folder in folders for module in _module_files(folder, parts)]
        yield "" if level else parts[0], modules
        if level:
            yield "", list(filter(Path.is_file, (folder / "__init__.py" for folder in folders)))
    named = (file.parent / name for name in _native_paths_in(tree))
    yield "", list(filter(os.path.isfile, named))


def _imported(tree: ast.Module) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yield each import's number of leading dots, and the parts of its dotted name."""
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


def _native_paths_in(tree: ast.Module) -> list[str]:
    """Return each string with a native suffix, alone and joined to the strings before it."""
    paths = set()
    for node in ast.walk(tree):
        for is_text, texts in itertools.groupby(map(_text, _path_parts(node)), bool):
            if is_text:
                paths.add(os.path.join(*texts))
    return sorted(path for path in paths if path.endswith(NATIVE_SUFFIXES))


def _path_parts(node: ast.AST) -> Sequence[ast.AST]:
    """Return the parts of `a / b / c` or `join(a, b, c)`. Any other node is its own only part."""
    if isinstance(node, ast.Call):
        return node.args
    later: list[ast.AST] = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        later.insert(0, node.right)
        node = node.left
    return [node, *later]


def _opens_from_current_folder(tree: ast.Module) -> bool:
    """Return whether the code opens a native file by a relative path, just as it is written."""
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and _last_name(call.func) in _OPENERS:
            arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
            listed = [item for argument in arguments for item in getattr(argument, "elts", [])]
            given = map(_text, [*call.args[:1], *listed])
            if any(path.endswith(NATIVE_SUFFIXES) and not os.path.isabs(path) for path in given):
                return True
    return False


def _last_name(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _text(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
