"""Import a user's function or class, and give it its parameters."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import sys
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Callable


class MisnamedError(Exception):
    """The flags do not suit the user's code. The message is meant for the user as it stands."""


def keep_freed_memory() -> None:
    """Spare NumPy's temporary arrays a page fault for each 4 kB in every batch.

    Once glibc has freed a block, it reuses memory for blocks up to that size, and no longer gives
    it back to the kernel each time. See M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(16 << 20)


def is_file(target: str) -> bool:
    return target.endswith(".py") or os.sep in target


def find(target: str, name: str, directory: str) -> Any:
    if is_file(target):
        module = _import_file(Path(directory, target))
    else:
        sys.path.insert(0, directory)
        module = importlib.import_module(target)
    if not hasattr(module, name):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise MisnamedError(
            f"--python: {target} has no {name}. It defines {', '.join(defined) or 'no function'}."
        )
    return getattr(module, name)


def ready(found: Any, name: str, params: dict[str, Any]) -> Callable[[Any], Any]:
    """A class gets the parameters once, as it is made, and a function with each batch."""
    is_class = isinstance(found, type)
    if callable(found) and (params or is_class):
        _check_fit(found, name, [] if is_class else [None], params)
    call: Callable[..., Any] = found(**params) if is_class else found
    if not callable(call):
        raise MisnamedError(f"--python: {name} must be a function, or a class with __call__.")
    return call if is_class or not params else partial(call, **params)


def _check_fit(found: Any, name: str, first: list[None], params: dict[str, Any]) -> None:
    try:
        signature = inspect.signature(found, follow_wrapped=False)
    except ValueError:  # it is compiled, and does not say
        return
    try:
        signature.bind(*first, **params)
    except TypeError as error:
        raise MisnamedError(f"--param does not suit {name}{signature}: {error}.") from None


def _import_file(path: Path) -> ModuleType:
    """As `python FILE` would run it, but not as __main__."""
    name = path.stem if path.stem not in sys.modules else f"worker_{path.stem}"
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv[:] = [str(path)]
    # Compiled afresh: cached bytecode misses an edit of the same length within one second.
    exec(compile(path.read_bytes(), str(path), "exec", dont_inherit=True), vars(module))
    return module
