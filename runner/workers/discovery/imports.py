"""Find the user's own modules that a script imports, without running any of it."""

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

_INSTALLED = ("site-packages", "dist-packages")


def watched(script: Path, worker: WorkerSpec) -> Iterator[Dependency]:
    for module in reached_from(script, Path(worker.directory))[1:]:
        yield Dependency.of(os.path.relpath(module, script.resolve().parent), [module], Role.CODE)


def reached_from(script: Path, directory: Path) -> list[Path]:
    """The script, and what it imports at any remove from beside itself or from the directory.

    Nothing, if the script is installed.
    """
    script = script.resolve()
    roots = [script.parent, *search_path(directory)]
    found = [] if is_installed(script) else [script]
    for path in found:  # which grows as it is read
        for module in _imported(path, roots):
            if module not in found and not is_installed(module):
                found.append(module)
    return found


def search_path(directory: Path) -> list[Path]:
    """Return where any interpreter finds the user's modules, if it is started in `directory`."""
    directory = directory.resolve()
    names = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [directory, *(directory / name for name in names if name)]


def own_files(modules: Iterable[Path], worker: WorkerSpec) -> Iterator[Dependency]:
    """Those of the modules that are not installed, with what they import."""
    for path in modules:
        if path.is_file() and not is_installed(path):
            yield Dependency.of(os.path.relpath(path, worker.directory), [path], Role.CODE)
            yield from watched(path, worker)


def source_of(name: str, roots: Sequence[Path]) -> Iterator[Path]:
    """The files that importing a dotted name runs: each package's, and then the module's."""
    parts = name.split(".") if name else []
    for root in roots:
        stems = [root.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
        paths = (path for stem in stems for path in (stem / "__init__.py", Path(f"{stem}.py")))
        if found := [path for path in paths if path.is_file()]:
            yield from found
            return


def _imported(path: Path, roots: list[Path]) -> Iterator[Path]:
    """Imports within functions count too, as those are read only when the function is called."""
    with suppress(OSError, SyntaxError, ValueError, IndexError, RecursionError):
        with catch_warnings(action="ignore"):
            tree = ast.parse(source := path.read_bytes())
        if b"sys.path" in source:
            roots += sorted(_added_roots(path, tree, roots[1]) - set(roots))
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (file for one in node.names for file in source_of(one.name, roots))
            elif isinstance(node, ast.ImportFrom):
                places = [path.parents[node.level - 1]] if node.level else roots
                names = (f"{node.module or ''}.{one.name}".strip(".") for one in node.names)
                yield from (file for name in names for file in source_of(name, places))


def _added_roots(path: Path, tree: ast.AST, directory: Path) -> set[Path]:
    """Where a file that changes `sys.path` may point it: above itself, or to a folder it names."""
    texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    names = [text for text in texts if isinstance(text, str) and "\n" not in text]
    names += [os.path.join(*pair) for pair in pairwise(names)] + [
        name.lstrip("/") for name in names
    ]
    bases = path.parent, path.parent.parent, directory
    places = (base / name for base in bases for name in ["", *names])
    return {place.resolve() for place in places if os.path.isdir(place)}


def is_installed(path: Path) -> bool:
    return any(part in _INSTALLED for part in path.parts) or path.is_relative_to(
        sysconfig.get_path("stdlib")
    )
