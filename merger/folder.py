"""Gather the files that each shard wrote to its {output_dir} into one output folder."""

import fnmatch
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from gpushard.base import console, storage
from gpushard.merger import joins
from gpushard.merger.results import Merge, Result

#: Where the files go whose name several shards wrote.
BY_SHARD = Path("by-shard")
_NAMED = 5


def gather(merge: Merge) -> Callable[[], None]:
    """The files that --join names are checked at once."""
    writers: dict[Path, list[Result]] = defaultdict(list)
    for result in merge.results:
        for file in storage.files_under(result.verified()):
            writers[file.relative_to(result.path)].append(result)
    joined = {name for name in writers if any(_matches(name, one) for one in merge.options.join)}
    folders = {above for name in writers for above in name.parents}
    apart = {
        name
        for name, results in writers.items()
        if (results[1:] and name not in joined) or name in folders
    }
    apart |= {name for name in writers if apart and name.is_relative_to(BY_SHARD)}
    for name in joined - apart if merge.is_trial else ():
        joins.check(merge, name, writers[name])

    def write() -> None:
        merge.draft.mkdir()
        for name, results in writers.items():
            if name in joined and name not in apart:
                joins.write(merge, name, results)
                continue
            for result in results:
                place = merge.draft / (BY_SHARD / result.label / name if name in apart else name)
                place.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(result.path / name, place)
        _report(merge, joined, apart)

    return write


def _matches(name: Path, pattern: str) -> bool:
    """A pattern with a slash is for the whole path. A name may hold a pattern's own signs."""
    text = str(name) if "/" in pattern else name.name
    return text == pattern or fnmatch.fnmatchcase(text, pattern.removeprefix("./"))


def _report(merge: Merge, joined: Iterable[Path], apart: set[Path]) -> None:
    for pattern in merge.options.join:
        if not any(_matches(name, pattern) for name in joined):
            console.warn(f"--join {pattern} matches no file that the command wrote.")
    if names := sorted(map(str, apart)):
        more = f" and {len(names) - _NAMED:,} more" * (len(names) > _NAMED)
        console.info(
            f"Several shards wrote {', '.join(names[:_NAMED])}{more}. Each shard's is kept under "
            f"{BY_SHARD}/, and --join NAME would join them."
        )
