"""The C++ and CUDA files that a Python file names, as for torch.utils.cpp_extension or NVRTC."""

from __future__ import annotations

import ast
import itertools
import os
from collections.abc import Iterator, Sequence

SUFFIXES = (".cu", ".cuh", ".cpp", ".cc", ".c", ".h", ".hpp", ".ptx")
_OPENERS = ("open", "load", "Path")


def named_in(tree: ast.Module) -> list[str]:
    """Each string with such a suffix, alone and joined to the strings that stand before it."""
    nodes = (n for n in ast.walk(tree) if isinstance(n, (ast.Constant, ast.Call, ast.BinOp)))
    paths = (path for node in nodes for path in _joined(_parts(node)))
    return sorted({path for path in paths if path.endswith(SUFFIXES)})


def opens_from_current_folder(tree: ast.Module) -> bool:
    """Whether it hands such a path on as it is written."""
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and _name(call.func) in _OPENERS:
            lists = (getattr(each, "elts", []) for each in _arguments(call))
            given = map(_text, [*call.args[:1], *itertools.chain(*lists)])
            if any(path.endswith(SUFFIXES) and not os.path.isabs(path) for path in given):
                return True
    return False


def _name(function: ast.expr) -> str:
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _arguments(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(each.value for each in call.keywords)]


def _parts(node: ast.AST) -> Sequence[ast.AST]:
    """Of `a / b / c` or `join(a, b, c)`."""
    if isinstance(node, ast.Call):
        return node.args
    later: list[ast.AST] = []
    while isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div):
        later.insert(0, node.right)
        node = node.left
    return [node, *later]


def _joined(parts: Sequence[ast.AST]) -> Iterator[str]:
    for is_text, texts in itertools.groupby(map(_text, parts), bool):
        if is_text:
            yield os.path.join(*texts)


def _text(node: ast.AST) -> str:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
