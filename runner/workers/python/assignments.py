"""Values that the caller has set on its own modules, as in `config.SCALE = 10`.

A worker imports such a module afresh, and would see the value that its file gives.
"""

import ast
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from warnings import catch_warnings


class Assignment(NamedTuple):
    module: str
    names: tuple[str, ...]  # any classes that it lies in, and then its own name
    value: Any


def modules_in(files: Iterable[Path]) -> Iterator[tuple[str, ModuleType, Path]]:
    """Yield the name, module and file of each imported module that came from one of the files."""
    wanted = {file.resolve() for file in files}
    if not wanted:
        return
    for name, module in sorted(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name != "__main__" and isinstance(file, str) and Path(file).resolve() in wanted:
            yield name, module, Path(file)


def changed(files: Iterable[Path]) -> list[Assignment]:
    """The constants of these files that now have other values, if the files are imported."""
    found = []
    for name, module, file in modules_in(files):
        for names, written in _constants(file):
            with suppress(AttributeError, ValueError):
                value = reduce(getattr, names, module)
                is_field = hasattr(type(value), "__set__")  # as a class with slots makes of it
                if not is_field and (type(value) is not type(written) or value != written):
                    found.append(Assignment(name, names, value))
    return found


def apply(assignments: Iterable[Assignment]) -> None:
    for module, (*classes, name), value in assignments:
        owner = reduce(getattr, classes, import_module(module))
        old: Any = getattr(owner, name, None)
        # In place where it can be, as other modules may have imported the same object.
        is_alike = type(old) is type(value)
        if is_alike and isinstance(old, dict | set):
            old.clear()
            old.update(value)
        elif is_alike and isinstance(old, list):
            old[:] = value
        else:
            setattr(owner, name, value)


def _constants(file: Path) -> Iterator[tuple[tuple[str, ...], Any]]:
    """What is given a literal value once, and which the module's own code never sets again."""
    with suppress(OSError, SyntaxError, ValueError):
        with catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
        own: set[str] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Global):
                own.update(node.names)
            elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
                own.add(ast.unparse(node.value).rpartition(".")[2])  # a cache, most often
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                own.update([node.attr] * (ast.unparse(node.value) != "self"))
        yield from (pair for pair in _literals(tree, ()) if pair[0][-1] not in own)


def _literals(
    scope: ast.Module | ast.ClassDef, above: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    outer = (one for one in scope.body if not isinstance(one, ast.FunctionDef | ast.ClassDef))
    nodes = (node for statement in outer for node in ast.walk(statement))
    stored = [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    for statement in scope.body:
        match statement:
            case ast.ClassDef(name=name, bases=bases) if "Enum" not in ast.unparse(ast.List(bases)):
                yield from _literals(statement, (*above, name))
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ) if stored.count(name) == 1 and not name.startswith("__"):
                with suppress(ValueError, TypeError):
                    yield (*above, name), ast.literal_eval(value)
