"""Gather the files that each shard wrote to its {output_dir} into one output folder."""

import fnmatch
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from gpushard.base import console, storage
from gpushard.merger import joins
from gpushard.merger.results import MergeRequest, Result

#: The subfolder for files whose names clash between shards.
BY_SHARD = Path("by-shard")
_MAX_NAMES_SHOWN = 5


def prepare(request: MergeRequest) -> Callable[[], None]:
    """Verify the results, and return a function that writes the output folder.

    A file that only one shard wrote keeps its name. Files of the same name are joined if --join
    matches them, and are otherwise kept under `BY_SHARD`.

    If `request.is_early_check` is set, test now that the files to be joined are compatible.
    """
    results_by_name: dict[Path, list[Result]] = defaultdict(list)
    for result in request.results:
        for file in storage.files_under(result.verified_path()):
            results_by_name[file.relative_to(result.path)].append(result)
    patterns = request.options.join
    matched = {
        name for name in results_by_name if any(_matches(name, pattern) for pattern in patterns)
    }
    clashing = _clashing_names(results_by_name, matched)
    to_join = matched - clashing
    if request.is_early_check:
        for name in to_join:
            joins.check(request, name, results_by_name[name])

    def write() -> None:
        request.temp_path.mkdir()
        for name, results in results_by_name.items():
            if name in to_join:
                joins.write(request, name, results)
                continue
            for result in results:
                relative_path = BY_SHARD / result.label / name if name in clashing else name
                target = request.temp_path / relative_path
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(result.path / name, target)
        _report(request, matched, clashing)

    return write


def _clashing_names(results_by_name: Mapping[Path, list[Result]], matched: set[Path]) -> set[Path]:
    """Return the names of the files that must go under `BY_SHARD`.

    `matched` holds the names that --join matches. A name clashes in two cases:

    - Several shards wrote a file with that name, and --join does not match the name.
    - The name is a file in one shard and a folder in another.
    """
    folders = {parent for name in results_by_name for parent in name.parents}
    clashing = {
        name
        for name, results in results_by_name.items()
        if (len(results) > 1 and name not in matched) or name in folders
    }
    if clashing:  # The command's own files under by-shard/ could clash with the moved files.
        clashing |= {name for name in results_by_name if name.is_relative_to(BY_SHARD)}
    return clashing


def _matches(name: Path, pattern: str) -> bool:
    """Return whether a --join pattern matches a file.

    A pattern with a slash is compared with the whole path, and other patterns with the base name.
    An exact match counts too, because a name can contain wildcard characters such as brackets.
    """
    text = str(name) if "/" in pattern else name.name
    return text == pattern or fnmatch.fnmatchcase(text, pattern.removeprefix("./"))


def _report(request: MergeRequest, matched: Iterable[Path], clashing: set[Path]) -> None:
    for pattern in request.options.join:
        if not any(_matches(name, pattern) for name in matched):
            console.warn(f"--join {pattern} matches no file that the command wrote.")
    if not clashing:
        return
    names = sorted(map(str, clashing))
    listed = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        listed += f" and {len(names) - _MAX_NAMES_SHOWN:,} more"
    console.notice(
        f"Several shards wrote {listed}. Each shard's copy is kept under {BY_SHARD}/. To join the "
        "copies, use --join NAME."
    )
