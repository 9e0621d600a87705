"""Find the user's own modules that a Python script imports, without running the script."""

import ast
import os
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from warnings import catch_warnings

from gpushard.job import WorkerSpec
from gpushard.job.dependencies import Dependency, Role

_INSTALLATION_FOLDERS = ("site-packages", "dist-packages")


def imported_by(script: Path, worker: WorkerSpec) -> Iterator[Dependency]:
    """Yield a dependency for each of the user's modules that a script imports, even indirectly."""
    script_folder = script.resolve().parent
    script_and_modules = with_imports(script, Path(worker.directory))
    for module in script_and_modules[1:]:
        yield Dependency.from_paths(os.path.relpath(module, script_folder), [module], Role.CODE)


def with_imports(script: Path, directory: Path) -> list[Path]:
    """Return the script, followed by the user's modules that it imports directly or indirectly.

    Modules are searched for beside the script, in the working `directory` and on PYTHONPATH. Return
    an empty list if the script itself is installed.
    """
    script = script.resolve()
    if is_installed(script):
        return []
    working_directory = directory.resolve()
    roots = [script.parent, *search_path(directory)]
    files = [script]
    for path in files:  # The list grows during the loop.
        for module in _direct_imports(path, roots, working_directory):
            if module not in files and not is_installed(module):
                files.append(module)
    return files


def search_path(directory: Path) -> list[Path]:
    """Return the folders in which Python finds the user's modules if it starts in `directory`."""
    directory = directory.resolve()
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [directory, *(directory / entry for entry in entries if entry)]


def user_modules(modules: Iterable[Path], worker: WorkerSpec) -> Iterator[Dependency]:
    """Yield a dependency for each module that is not installed, and for the modules it imports."""
    for path in modules:
        if path.is_file() and not is_installed(path):
            yield Dependency.from_paths(os.path.relpath(path, worker.directory), [path], Role.CODE)
            yield from imported_by(path, worker)


def source_files(name: str, roots: Sequence[Path]) -> list[Path]:
    """Return the files that run when a dotted name is imported, from the first root that has any.

    For "a.b", these may be a/__init__.py and a/b.py.
    """
    if not name:
        return []
    for root in roots:
        files = []
        stem = root
        for part in name.split("."):
            stem = stem / part
            candidates = (stem / "__init__.py", Path(f"{stem}.py"))
            files += [path for path in candidates if path.is_file()]
        if files:
            return files
    return []


def is_installed(path: Path) -> bool:
    """Return whether a file belongs to an installed package or to the standard library."""
    if any(part in _INSTALLATION_FOLDERS for part in path.parts):
        return True
    return path.is_relative_to(sysconfig.get_path("stdlib"))


def _direct_imports(path: Path, roots: list[Path], directory: Path) -> Iterator[Path]:
    """Yield the files that a module imports. Stop silently if the module cannot be analysed.

    Imports inside functions are included, because the worker reads those modules only when the
    function is called. If the module changes `sys.path`, the likely folders are added to `roots`.
    """
    with suppress(OSError, SyntaxError, ValueError, IndexError, RecursionError):
        source = path.read_bytes()
        with catch_warnings(action="ignore"):
            tree = ast.parse(source)
        if b"sys.path" in source:
            roots.extend(sorted(_possible_roots(path, tree, directory) - set(roots)))
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from source_files(alias.name, roots)
            elif isinstance(node, ast.ImportFrom):
                is_relative = node.level > 0
                folders = [path.parents[node.level - 1]] if is_relative else roots
                for alias in node.names:
                    dotted_name = f"{node.module or ''}.{alias.name}".strip(".")
                    yield from source_files(dotted_name, folders)


def _possible_roots(path: Path, tree: ast.AST, directory: Path) -> set[Path]:
    """Guess the folders that a module may add to `sys.path`.

    The starting points are the module's folder, that folder's parent and the working directory. The
    guesses are those three, and the folders below them that the module's string literals name.
    """
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    literals = [value for value in constants if isinstance(value, str) and "\n" not in value]
    joined_pairs = [os.path.join(first, second) for first, second in pairwise(literals)]
    made_relative = [literal.lstrip("/") for literal in literals]  # As in `HERE + "/lib"`.
    names = ["", *literals, *joined_pairs, *made_relative]
    bases = (path.parent, path.parent.parent, directory)
    candidates = (base / name for base in bases for name in names)
    return {candidate.resolve() for candidate in candidates if os.path.isdir(candidate)}
