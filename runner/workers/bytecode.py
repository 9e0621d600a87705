"""Keep a worker from running the cached bytecode of an earlier version of a module.

Python trusts its cache while the source has the same size, and the same time to the second. A quick
edit, or a copy that keeps times, passes that test. The results would then be of the old code.
"""

import glob
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

from gpushard.job.dependencies import Dependency


def remove_outdated(files: Iterable[Dependency]) -> None:
    """Remove each cache file that was written before its source last changed."""
    sources = (Path(path) for file in files for path in file.paths if path.endswith(".py"))
    for source in sources:
        folder = Path(cache_from_source(source)).parent  # shared by all versions of Python
        for cached in folder.glob(f"{glob.escape(source.stem)}.*.pyc"):
            with suppress(OSError):  # another worker was first, or the folder is not ours
                if cached.stat().st_ctime_ns <= source.stat().st_ctime_ns:
                    cached.unlink()
