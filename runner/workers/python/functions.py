"""A worker that was given to `gpushard.run` as an object, and is kept in the job folder."""

import json
import os
import pickle
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpushard.base import UsageError, storage
from gpushard.job import Job
from gpushard.runner.workers.discovery import imports, words
from gpushard.runner.workers.python import assignments, module_state

_TARGET = re.compile(r"function-([0-9a-f]{32})")
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class Pickled:
    digest: str
    name: str
    about: dict[str, Any]
    data: bytes

    @property
    def flag(self) -> str:
        """The value of --python that stands for it."""
        return f"function-{self.digest}:{self.name}"


def digest_in(target: str) -> str | None:
    """None if --python names a file or a module."""
    return found[1] if (found := _TARGET.fullmatch(target)) else None


def pickled(function: Any) -> Pickled:
    from gpushard.runner.workers import pickling
    from gpushard.runner.workers.discovery.fingerprint import Fingerprint

    name = str(getattr(function, "__name__", type(function).__name__)).replace(":", "")
    try:
        found = Fingerprint(function)
        sources = _sources(found.modules, found.imported)
        own = [file for one in sources for file in imports.reached_from(Path(one), Path())]
        data = pickling.dumps(function)
        if assigned := list(map(tuple, assignments.changed(own))):
            data, found = pickling.dumps(assigned) + data, Fingerprint((function, assigned))
    except Exception as error:  # an object's own code decides what it raises
        raise UsageError(
            f"python={name} cannot be sent to the workers, for something that it uses ({error}). "
            "Give a class instead, and make that thing in its __init__."
        ) from None
    about: dict[str, Any] = {"python": _PYTHON, "path": list(map(os.path.abspath, sys.path))}
    about |= {"modules": sources, "assigns": bool(assigned)}
    about["files"] = sorted(word for word in found.words if words.may_be_path(word))
    about["state"] = module_state.of(own)
    return Pickled(found.digest, name, about, data)


def _sources(modules: set[str], imported: set[str]) -> list[str]:
    files = [getattr(sys.modules.get(module), "__file__", None) for module in modules]
    roots = list(map(Path, sys.path))
    files += [str(file) for name in imported for file in imports.source_of(name, roots)]
    return sorted({os.path.abspath(file) for file in files if file and file.endswith(".py")})


def save(job: Job, function: Pickled) -> None:
    path = job.function(function.digest)
    job.create()
    path.parent.mkdir(exist_ok=True)
    storage.sweep(path.parent)
    with storage.drafting(path.parent) as draft:
        with open(draft, "xb") as file:
            file.writelines([json.dumps(function.about).encode(), b"\n", function.data])
        storage.sync(draft)
        draft.replace(path)


def about(path: Path) -> dict[str, Any]:
    """What is known of a saved function without running any of it."""
    again = "Call gpushard.run with the function again."
    try:
        with open(path, "rb") as file:
            found: dict[str, Any] = json.loads(file.readline())
    except (FileNotFoundError, ValueError):
        raise UsageError(f"The job's function, {path}, is gone or damaged. {again}") from None
    if found["python"] != _PYTHON:
        raise UsageError(f"The job's function was saved by Python {found['python']}. {again}")
    return found


def state_warning(path: Path) -> str:
    """Name the values on the user's modules that did not reach this worker, after `load`."""
    lost = module_state.differing(about(path).get("state", {}))
    if not lost:
        return ""
    return (
        f"warning: the workers import your modules afresh, and there {', '.join(lost)} "
        f"{'has another value' if len(lost) == 1 else 'have other values'} than in the caller. If "
        "results depend on that, pass the values in params=, or let the function capture them."
    )


def load(path: Path) -> Any:
    """It finds its modules where the process that saved it did."""
    sys.path[:] = dict.fromkeys([*about(path)["path"], *sys.path])
    with open(path, "rb") as file:
        if json.loads(file.readline()).get("assigns"):
            assignments.apply(pickle.load(file))
        return pickle.load(file)
