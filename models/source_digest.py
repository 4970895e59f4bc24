"""Hashes of the user's files that change when the model's class may compute something else.

Comments, docstrings, layout, the `__main__` block and definitions that nothing uses do not count.
"""

import ast
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

LOOKUPS = {"globals", "vars", "getattr()", "eval", "exec", "__dict__", "__subclasses__"}
"""With one of these, code can reach a definition without spelling its name."""
LIBRARY_NAMES = {"self", "torch", "nn", "F", "np"}  # getattr(nn, name) reaches no file of the user


def source_digests(source: Mapping[str, bytes], class_name: str) -> dict[str, str]:
    """For each of the files that has code which counts."""
    statements = {file: list(_statements(content)) for file, content in source.items()}
    waiting = [statement for found in statements.values() for statement in found]
    used = set(class_name.split("."))
    while reached := [statement for statement in waiting if _counts(statement, used)]:
        waiting = [statement for statement in waiting if statement not in reached]
        used.update(name for statement in reached for name in _names_in(statement))
    digests = {}
    for file, found in sorted(statements.items()):
        if counted := [_plain(statement) for statement in found if statement not in waiting]:
            digests[file] = hashlib.sha256(ascii(counted).encode()).hexdigest()[:12]
    return digests


def _statements(content: bytes) -> Iterator[ast.stmt]:
    """Those at the top level, with an import of several names as one for each."""
    for statement in ast.parse(content).body:
        if isinstance(statement, ast.Import):
            yield from (ast.Import([alias]) for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                yield ast.ImportFrom(statement.module, [alias], statement.level)
        elif isinstance(statement, ast.If) and _is_main_block(statement):
            yield from statement.orelse
        elif not _is_docstring(statement):
            yield statement


def _is_main_block(statement: ast.If) -> bool:
    return ast.unparse(statement.test) == "__name__ == '__main__'"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _counts(statement: ast.stmt, used: set[str]) -> bool:
    name = _defined_name(statement)
    return name in (None, "*") or name in used or not used.isdisjoint(LOOKUPS)


def _defined_name(statement: ast.stmt) -> str | None:
    """The name that a statement defines, if it does nothing else."""
    match statement:
        case ast.FunctionDef(name=name, decorator_list=[]):
            return name
        case ast.ClassDef(name=name, decorator_list=[]):
            return name
        case ast.Import(names=[alias]) | ast.ImportFrom(names=[alias]):
            return alias.asname or alias.name.partition(".")[0]
        case ast.Assign(targets=[ast.Name(id=name)], value=value):
            calls = any(isinstance(node, ast.Call) for node in ast.walk(value))
            return None if calls else name
    return None


def _names_in(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Call(func=ast.Name(id="getattr"), args=[owner, *_]):
                if ast.unparse(owner).partition(".")[0] not in LIBRARY_NAMES:
                    yield "getattr()"
            case ast.Name(id=name) | ast.alias(name=name):
                yield name
            case ast.Attribute(attr=name) if name != "eval":  # model.eval() looks nothing up
                yield name


def _plain(node: Any) -> Any:
    """The tree without its empty fields, of which each version of Python has others."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _plain(value) for name, value in ast.iter_fields(node)}
    return type(node).__name__, {k: v for k, v in fields.items() if v is not None and v != []}
