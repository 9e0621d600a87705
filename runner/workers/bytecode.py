"""Keep a worker from running the cached bytecode of an earlier version of a module.

Python trusts a cached file if the source has the same size and the same modification time, to the
second. A quick edit passes that test, and so does a copy that preserves times. The results would
then come from the old code.
"""

import glob
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

from gpushard.job.dependencies import Dependency


def remove_outdated(dependencies: Iterable[Dependency]) -> None:
    """Remove each bytecode file that was written before its source last changed."""
    for dependency in dependencies:
        for path in dependency.paths:
            if path.endswith(".py"):
                _remove_outdated_for(Path(path))


def _remove_outdated_for(source: Path) -> None:
    cache_folder = Path(cache_from_source(source)).parent  # All versions of Python share it.
    for cached in cache_folder.glob(f"{glob.escape(source.stem)}.*.pyc"):
        # Another worker may have removed the file, or the folder may belong to another user.
        with suppress(OSError):
            if cached.stat().st_ctime_ns <= source.stat().st_ctime_ns:
                cached.unlink()
