"""Import a user's function or class, and bind the parameters of --param to it."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import os
import pickle
import sys
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Callable, Iterable, Sequence

#: glibc is made to reuse freed blocks of up to this size.
_REUSED_BLOCK_BYTES = 16 << 20
#: A worker asks for its input's header by having a parameter of this name, without a default.
_HEADER_PARAMETER = "bam_header"


class MisnamedError(Exception):
    """The error for flags that do not suit the user's code. Its message is shown unchanged."""


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks, so that NumPy's temporary arrays cause fewer page faults.

    By default, glibc returns each large block to the kernel, and every batch then pays a page fault
    for each 4 kB. After it has freed one large block, glibc reuses memory for all blocks up to that
    size. See M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(_REUSED_BLOCK_BYTES)  # Allocated, and freed at once.


def is_file(target: str) -> bool:
    """Return whether the TARGET of `--python TARGET:NAME` is a file rather than a module."""
    return target.endswith(".py") or os.sep in target


def import_object(flag: str, target: str, name: str, directory: str) -> object:
    """Import the file or module `target`, relative to `directory`, and return its `name`.

    `flag` is the flag that named the object, for error messages.
    """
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
            f"{flag}: {target} has no {name}. It defines {', '.join(defined) or 'no function'}."
        )
    return getattr(module, name)


def accepted_params(worker: object, params: dict[str, object]) -> dict[str, object]:
    """Return the parameters that a function or class has a keyword for."""
    if not callable(worker):
        return {}
    try:
        parameters = list(inspect.signature(worker).parameters.values())
    except ValueError:  # A compiled function may have no signature.
        return {}
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return params
    if not isinstance(worker, type):
        del parameters[:1]  # This parameter is for the batch or the record.
    names = {parameter.name for parameter in parameters}
    return {name: value for name, value in params.items() if name in names}


def bind(
    flag: str, worker: object, name: str, params: dict[str, object], per_call: Sequence[str] = ()
) -> Callable[..., object]:
    """Return a callable that takes only a batch or a record, and the keywords in `per_call`.

    If `worker` is a class, it is instantiated once with `params`. If it is a function, it gets
    `params` with every call. `flag` and `name` are used in error messages.
    """
    if isinstance(worker, type):
        _reject_sheet_params(worker, per_call, f"{name} is made only once. Give it to __call__")
        _check_signature(worker, name, [], params)
        worker = worker(**params)
        params = {}
    function = _require_callable(flag, worker, name)
    if not params and not per_call:
        return function
    later_params = dict.fromkeys(per_call)
    if wants_header(function):
        later_params[_HEADER_PARAMETER] = None
    # None takes the place of the batch.
    _check_signature(function, name, [None], {**later_params, **params})
    return partial(function, **params)


def _reject_sheet_params(function: Callable[..., object], names: Sequence[str], why: str) -> None:
    """Raise MisnamedError if a function that cannot get a sheet's cells has a parameter for one."""
    if not names:
        return
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A compiled function may have no signature.
        return
    for name in names:
        if name in parameters:
            raise MisnamedError(f"--param {name} differs from sample to sample, but {why}.")


def wants_header(function: Callable[..., object]) -> bool:
    """Return whether a worker asks for the header of its BAM file."""
    try:
        _, *parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A compiled function may have no signature.
        return False
    return any(
        parameter.name == _HEADER_PARAMETER and parameter.default is parameter.empty
        for parameter in parameters
    )


def passing_header(function: Callable[..., object]) -> Callable[..., object]:
    """Return a callable that passes on to the worker what the worker wants.

    The callable takes a batch, the batch's header, and the sample's keyword arguments.
    """
    if not wants_header(function):
        return lambda batch, _header, params: function(batch, **params)

    def call(batch: object, header: str | None, params: dict[str, object]) -> object:
        if header is None:
            raise MisnamedError(
                f"The worker has a parameter {_HEADER_PARAMETER}, but the input is not a BAM file."
            )
        return function(batch, **{_HEADER_PARAMETER: header}, **params)

    return call


def check_preparer(function: Callable[..., object]) -> None:
    """Raise MisnamedError if a preparer asks for the header, which only a worker can get."""
    if wants_header(function):
        raise MisnamedError(
            f"--prepare cannot have a parameter {_HEADER_PARAMETER}. Only the --python worker gets "
            "the header."
        )


def check_preparer_params(preparer: object, per_call: Sequence[str]) -> None:
    """Raise MisnamedError if a preparer asks for a sheet's cells, which only a worker can get."""
    if callable(preparer):
        _reject_sheet_params(preparer, per_call, "only the --python worker can get such a value")


def unpickle_prepared(pickles: Iterable[memoryview]) -> list[object]:
    """Return new objects for the records that a preparer has pickled."""
    try:
        return [pickle.loads(pickled) for pickled in pickles]
    except Exception as error:  # An object's own unpickling code may raise anything.
        raise MisnamedError(
            "--prepare returned an object that cannot be rebuilt in the worker "
            f"({type(error).__name__}: {error}). Return built-in types or arrays instead."
        ) from None


def _require_callable(flag: str, worker: object, name: str) -> Callable[..., object]:
    if not callable(worker):
        raise MisnamedError(f"{flag}: {name} must be a function, or a class with __call__.")
    return worker


def _check_signature(
    function: Callable[..., object], name: str, positional: list[None], params: dict[str, object]
) -> None:
    """Raise MisnamedError if `function` cannot be called with these arguments."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # A compiled function may have no signature.
        return
    try:
        signature.bind(*positional, **params)
    except TypeError as error:
        raise MisnamedError(f"--param does not suit {name}{signature}: {error}.") from None


def _import_file(path: Path) -> ModuleType:
    """Run a file with the `sys.path` and `sys.argv` of `python FILE`, but not as `__main__`."""
    name = f"worker_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv[:] = [str(path)]
    # Cached bytecode is not used, because it misses an edit of the same length within one second.
    code = compile(path.read_bytes(), str(path), "exec", dont_inherit=True)
    exec(code, vars(module))
    return module
