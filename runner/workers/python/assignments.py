"""Copy the constants that the caller has reassigned, as in `config.SCALE = 10`, to the workers.

A worker imports such a module again, and would otherwise see the value in the module's file.
"""

import ast
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from warnings import catch_warnings

#: The names that lead from a module to a constant: ("SCALE",), or ("Config", "SCALE") in a class.
AttributePath = tuple[str, ...]


class Assignment(NamedTuple):
    """The value that the caller has given to one constant of a module."""

    module: str
    path: AttributePath
    value: Any


def imported_modules(files: Iterable[Path]) -> Iterator[tuple[str, ModuleType, Path]]:
    """Yield the name, module and file of each imported module that came from one of the files."""
    resolved_files = {file.resolve() for file in files}
    if not resolved_files:
        return
    for name, module in sorted(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name != "__main__" and isinstance(file, str) and Path(file).resolve() in resolved_files:
            yield name, module, Path(file)


def find_changed(files: Iterable[Path]) -> list[Assignment]:
    """Return the constants whose current value differs from the literal in their source file.

    Files that this process has not imported are ignored.
    """
    changed = []
    for module_name, module, file in imported_modules(files):
        for path, literal in _constants(file):
            with suppress(AttributeError, ValueError):
                value = reduce(getattr, path, module)
                # In a class with slots, a field's default value is replaced by a descriptor.
                if hasattr(type(value), "__set__"):
                    continue
                if type(value) is not type(literal) or value != literal:
                    changed.append(Assignment(module_name, path, value))
    return changed


def apply(assignments: Iterable[Assignment]) -> None:
    """Import each assignment's module, and set the constant."""
    for module_name, path, value in assignments:
        *class_names, name = path
        owner = reduce(getattr, class_names, import_module(module_name))
        old_value = getattr(owner, name, None)
        is_same_type = type(old_value) is type(value)
        # Containers are updated in place, because other modules may have imported the same object.
        if is_same_type and isinstance(old_value, dict | set):
            old_value.clear()
            old_value.update(value)
        elif is_same_type and isinstance(old_value, list):
            old_value[:] = value
        else:
            setattr(owner, name, value)


def _constants(file: Path) -> Iterator[tuple[AttributePath, object]]:
    """Yield each variable that a file sets to a literal once and never changes, with its value."""
    with suppress(OSError, SyntaxError, ValueError):
        with catch_warnings(action="ignore"):
            tree = ast.parse(file.read_bytes())
        modified_names = _names_modified_by(tree)
        for path, literal in _literal_assignments(tree, ()):
            if path[-1] not in modified_names:
                yield path, literal


def _names_modified_by(tree: ast.Module) -> set[str]:
    """Return the names of the variables that a module's own code may change after defining them."""
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Global):
            names.update(node.names)
        elif isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            # This is `NAME[key] = ...`, which usually fills a cache.
            names.add(ast.unparse(node.value).rpartition(".")[2])
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            # This is `something.NAME = ...`. Setting `self.NAME` does not change the class.
            is_on_instance = ast.unparse(node.value) == "self"
            if not is_on_instance:
                names.add(node.attr)
    return names


def _literal_assignments(
    scope: ast.Module | ast.ClassDef, scope_path: AttributePath
) -> Iterator[tuple[AttributePath, object]]:
    """Yield the names in a scope and its classes whose only assignment is a literal.

    The members of an enum, and names that begin with two underscores, are left out.
    """
    assignment_counts = _count_assignments(scope)
    for statement in scope.body:
        match statement:
            case ast.ClassDef(name=name, bases=bases):
                is_enum = any("Enum" in ast.unparse(base) for base in bases)
                if not is_enum:
                    yield from _literal_assignments(statement, (*scope_path, name))
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
            ):
                if assignment_counts[name] == 1 and not name.startswith("__"):
                    with suppress(ValueError, TypeError):  # The value is not a literal.
                        yield (*scope_path, name), ast.literal_eval(value)


def _count_assignments(scope: ast.Module | ast.ClassDef) -> Counter[str]:
    """Count the assignments to each name in a scope, outside its functions and classes."""
    counts: Counter[str] = Counter()
    for statement in scope.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                counts[node.id] += 1
    return counts
