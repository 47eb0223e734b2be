"""What a Python file defines, learned without running it."""

from __future__ import annotations

import ast
import importlib.util
import warnings
from collections.abc import Iterator
from pathlib import Path

from pytest_kernopt.core.errors import SetupError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SCOPES = (*_DEFINITIONS, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def parse(content: bytes) -> ast.Module | None:
    """None for a file that does not parse. Loading it reports the error."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(content)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


class Outline:
    def __init__(self, path: Path, content: bytes) -> None:
        try:
            is_text = "\0" not in importlib.util.decode_source(content)
        except (SyntaxError, UnicodeError):
            is_text = False
        if not is_text:
            raise SetupError(f"{path} is not UTF-8 text, which Python needs. Save it as UTF-8.")
        tree = parse(content)
        self._nodes = list(_top_level(tree)) if tree else []
        self.definitions = [node.name for node in self._nodes if isinstance(node, _DEFINITIONS)]
        self._names = {*self.definitions, *_bound_names(self._nodes)}
        used = {node.id for node in self._nodes if isinstance(node, ast.Name)}
        # Whether running the file could define names that its text does not show.
        self.is_open = tree is None or "*" in self._names or bool(used & {"globals", "exec"})

    def defines(self, *names: str) -> bool:
        return self._names.issuperset(names)

    def parameters(self, function: str) -> list[str] | None:
        """The names that a function takes. None if it is not defined here, or may take any."""
        for node in reversed(self._nodes):
            if isinstance(node, ast.FunctionDef) and node.name == function:
                names = [argument.arg for argument in node.args.args + node.args.kwonlyargs]
                if node.args.kwarg is None:
                    return names
                keys = _keys_read(node, node.args.kwarg.arg)
                return None if keys is None else list(dict.fromkeys(names + keys))
        return None

    def constants(self) -> list[str]:
        """The module's variables that are not plainly collections or objects."""
        assignments = (
            node for node in self._nodes if isinstance(node, (ast.Assign, ast.AnnAssign))
        )
        names: list[str] = []
        for node in assignments:
            is_compound = isinstance(node.value, (ast.Tuple, ast.List, ast.Dict, ast.Call))
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if not (is_compound and isinstance(target, ast.Name)):
                    names += _bound_names(list(ast.walk(target)))
        return list(dict.fromkeys(names))


def with_constants(tree: ast.Module, constants: dict[str, object]) -> ast.Module:
    """Set each constant right after the file does, so that what is derived from it follows."""
    body = []
    for statement in tree.body:
        body.append(statement)
        for name in constants.keys() & set(_bound_names([*_top_level(statement)])):
            (setting,) = ast.parse(f"{name} = {constants[name]!r}").body
            body.append(ast.increment_lineno(setting, statement.lineno - 1))
    return ast.Module(body, [])


def _top_level(root: ast.AST) -> Iterator[ast.AST]:
    pending = [root]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _SCOPES):
            pending += reversed(list(ast.iter_child_nodes(node)))


def _bound_names(nodes: list[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name


def _keys_read(function: ast.FunctionDef, mapping: str) -> list[str] | None:
    """The keys in `mapping["M"]` and `mapping.get("M")`. None if it is used in any other way."""

    def is_mapping(node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == mapping

    keys: list[ast.expr] = []
    for node in ast.walk(function):
        if isinstance(node, ast.Subscript) and is_mapping(node.value):
            keys.append(node.slice)
        elif isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            keys += (
                node.args[:1] if method.attr in ("get", "pop") and is_mapping(method.value) else []
            )
    names = [str(key.value) for key in keys if isinstance(key, ast.Constant)]
    return names if names and len(names) == sum(map(is_mapping, ast.walk(function))) else None
