"""Taking from a script the definitions that some names need, since importing it would run it."""

import ast
import importlib.util
import re
import symtable
from collections.abc import Iterable

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ASSIGNMENTS = (ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign, ast.AugAssign)


def definitions_for(source: bytes, names: Iterable[str]) -> str:
    """Return the script's top-level statements that bind these names, and those that they use."""
    text = importlib.util.decode_source(source)
    statements = list(_statements(ast.parse(text).body))
    needed, kept = {*names, "*"}, set[int]()
    while more := [
        index
        for index, statement in enumerate(statements)
        if index not in kept and needed & _bound_by(statement)
    ]:
        kept.update(more)
        needed.update(*(_used_by(statements[index]) for index in more))
    lines, parts = text.split("\n"), []
    for statement in (statements[index] for index in sorted(kept)):
        if isinstance(statement, _DEFINITIONS) and not statement.col_offset:
            first = min(one.lineno for one in (statement, *statement.decorator_list))
            parts.append("\n\n{}\n\n".format("\n".join(lines[first - 1 : statement.end_lineno])))
        else:
            parts.append(ast.unparse(statement))
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join(parts)).strip() + "\n"


def _statements(body: list[ast.stmt]) -> Iterable[ast.stmt]:
    """Yield the statements that may define something, also under `if __name__ == "__main__"`."""
    for statement in body:
        if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
            yield from _statements(statement.body)
        elif isinstance(statement, (*_DEFINITIONS, *_ASSIGNMENTS, ast.If, ast.Try)):
            yield statement


def _bound_by(node: ast.AST) -> set[str]:
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if isinstance(node, ast.ImportFrom) and node.module == "__future__":
        return {"*"}
    if isinstance(node, ast.alias):
        return {(node.asname or node.name).partition(".")[0]}
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, (ast.comprehension, ast.Lambda)):
        return set()
    return set[str]().union(*map(_bound_by, ast.iter_child_nodes(node)))


def _used_by(statement: ast.stmt) -> set[str]:
    """Return the global names that a statement reads. A function's own variables are none."""
    found, tables = set(), [symtable.symtable(ast.unparse(statement), "", "exec")]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        found |= {
            one.get_name() for one in table.get_symbols() if one.is_global() and one.is_referenced()
        }
    return found
