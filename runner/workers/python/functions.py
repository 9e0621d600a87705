"""Save and load a worker or preparer that was passed to `gpushard.run` as an object.

The job folder keeps each such worker in one file. The file's first line is JSON metadata. A pickle
of the caller's reassigned constants follows, if there are any, and then the worker's pickle.
"""

import json
import os
import pickle
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from gpushard.base import UsageError, storage
from gpushard.base.json_types import JsonObject
from gpushard.job import Job
from gpushard.runner.workers.discovery import imports, words
from gpushard.runner.workers.python import assignments, module_state

#: Matches the TARGET in `--python TARGET:NAME` for a saved function, and captures its digest.
_TARGET = re.compile(r"function-([0-9a-f]{32})")
_PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@dataclass(frozen=True)
class PickledWorker:
    """A worker that is ready to be saved in the job folder."""

    #: The fingerprint of the worker and all that it captures.
    digest: str
    name: str
    metadata: JsonObject
    #: The pickles, which follow the metadata in the saved file.
    data: bytes

    @property
    def flag(self) -> str:
        """The value of --python or --prepare that refers to this worker."""
        return f"function-{self.digest}:{self.name}"


def digest_in(target: str) -> str | None:
    """Return the digest in the TARGET of `--python TARGET:NAME`, or None for a file or module."""
    match = _TARGET.fullmatch(target)
    return match[1] if match else None


def pickle_worker(function: object, keyword: str = "python") -> PickledWorker:
    """Pickle a function, class or callable object. Raise UsageError if that is not possible.

    `keyword` is the API's keyword that was given the object, for the error message.
    """
    from gpushard.runner.workers import pickling
    from gpushard.runner.workers.discovery.fingerprint import Fingerprint

    name = str(getattr(function, "__name__", type(function).__name__)).replace(":", "")
    try:
        fingerprint = Fingerprint(function)
        sources = _source_files(fingerprint.modules, fingerprint.imported)
        user_files = []
        for source in sources:
            user_files += imports.with_imports(Path(source), Path())
        data = pickling.dumps(function)
        # Plain tuples keep the name of gpushard's class out of the pickle and the digest.
        reassigned = [tuple(assignment) for assignment in assignments.find_changed(user_files)]
        if reassigned:
            data = pickling.dumps(reassigned) + data
            fingerprint = Fingerprint((function, reassigned))
    except Exception as error:  # An object's own pickling code may raise anything.
        raise UsageError(
            f"{keyword}={name} cannot be sent to the workers, because it uses an object that "
            f"cannot be pickled ({error}). Pass a class instead, and create that object in its "
            "__init__."
        ) from None
    metadata = {
        "python": _PYTHON_VERSION,
        "path": [os.path.abspath(entry) for entry in sys.path],
        "modules": sources,
        "assigns": bool(reassigned),
        "files": sorted(word for word in fingerprint.words if words.may_be_path(word)),
        "state": module_state.snapshot(user_files),
    }
    return PickledWorker(fingerprint.digest, name, metadata, data)


def _source_files(loaded_modules: set[str], imported_later: set[str]) -> list[str]:
    """Return the .py files of modules that are loaded now, or that the worker imports later."""
    files = [getattr(sys.modules.get(module), "__file__", None) for module in loaded_modules]
    roots = [Path(entry) for entry in sys.path]
    for name in imported_later:
        files += map(str, imports.source_files(name, roots))
    return sorted({os.path.abspath(file) for file in files if file and file.endswith(".py")})


def save(job: Job, function: PickledWorker) -> None:
    """Write a pickled worker into the job folder atomically."""
    path = job.function(function.digest)
    job.create()
    path.parent.mkdir(exist_ok=True)
    storage.sweep(path.parent)
    with storage.drafting(path.parent) as temporary:
        with open(temporary, "xb") as file:
            file.writelines([json.dumps(function.metadata).encode(), b"\n", function.data])
        storage.sync(temporary)
        temporary.replace(path)


def read_metadata(path: Path) -> JsonObject:
    """Return a saved worker's metadata, without unpickling anything.

    Raise UsageError if the file is missing or damaged, or was saved by another version of Python.
    """
    advice = "Call gpushard.run with the function again."
    try:
        with open(path, "rb") as file:
            metadata: JsonObject = json.loads(file.readline())
    except (FileNotFoundError, ValueError):
        raise UsageError(f"The job's function, {path}, is gone or damaged. {advice}") from None
    if metadata["python"] != _PYTHON_VERSION:
        raise UsageError(f"The job's function was saved by Python {metadata['python']}. {advice}")
    return metadata


def state_warning(path: Path) -> str:
    """Return a warning about module variables whose values differ from the caller's, or "".

    Call this function after `load`, which imports the user's modules.
    """
    names = module_state.find_differences(read_metadata(path).get("state", {}))
    if not names:
        return ""
    differ = "has a different value" if len(names) == 1 else "have different values"
    return (
        f"warning: {', '.join(names)} {differ} in the workers than in the caller, because the "
        "workers import your modules again. If the results depend on this, pass the values in "
        "params=, or let the function capture them."
    )


def load(path: Path) -> object:
    """Unpickle a saved worker, with the caller's `sys.path` and reassigned constants."""
    sys.path[:] = dict.fromkeys([*read_metadata(path)["path"], *sys.path])
    with open(path, "rb") as file:
        metadata = json.loads(file.readline())
        if metadata.get("assigns"):
            assignments.apply(pickle.load(file))
        return pickle.load(file)
