"""Find the samples among the inputs, and give each its name."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path, PurePath

from gpushard.base import InputError, UsageError, console, storage
from gpushard.formats import format_table
from gpushard.job import Job
from gpushard.splitter import partners, planning
from gpushard.splitter.folders import indexes
from gpushard.splitter.folders.scan import Scan
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions


@dataclass(frozen=True)
class Found:
    name: str
    inputs: list[Named]  # one, or a pair


def find(job: Job, names: Sequence[Named], options: SplitOptions) -> list[Found]:
    if any(named.kind == "pipe" for named in names):
        raise UsageError("--each names its outputs after files, so it cannot read a pipe.")
    globs = [glob for glob in options.glob or () if glob.endswith("/")] or options.glob or ()
    if globs and not any(map(_holds_samples, names)):
        raise UsageError("--glob applies only to folders.")
    outputs = _own_outputs(job) if any(map(_holds_samples, names)) else set()

    def members(named: Named, globs: Sequence[str]) -> list[Named]:
        return _members(named, globs, outputs) if _holds_samples(named) else [named]

    if not options.paired:
        groups = [[member] for named in names for member in members(named, globs)]
    elif not any(map(_holds_samples, names)) and len(names) % 2 == 0:
        groups = _two_in_a_row(names)
    elif all(map(_holds_samples, names)) and len(names) <= 2 and 2 in (len(names), len(globs)):
        sides = ([glob] for glob in globs) if len(globs) == 2 else (globs, globs)
        groups = _paired(*map(members, (names[0], names[-1]), sides))
    else:
        raise UsageError(
            "--each with --paired takes two folders, one folder with two --glob patterns, or an "
            "even number of files."
        )
    return _named(groups)


def inner_globs(options: SplitOptions) -> tuple[str, ...] | None:
    """Where the samples are folders, the other patterns choose the files in them."""
    globs = options.glob or ()
    others = tuple(glob for glob in globs if not glob.endswith("/"))
    return others if 0 < len(others) < len(globs) else None


def name_of(named: Named) -> str:
    path = PurePath(os.path.abspath(named.path))
    return path.name if _holds_samples(named) else partners.bare_name(path)


def _holds_samples(named: Named) -> bool:
    return named.kind == "folder" and not format_table.of_folder(named.path)


def _own_outputs(job: Job) -> set[str]:
    """What this job has written, which may lie in an input folder."""
    own = (job.all_samples / name / job.outputs.name for name in storage.names(job.all_samples))
    written = (storage.read_each(place, lambda path, **_: str(path)) for place in own)
    return {*planning.own_outputs(job), *chain.from_iterable(written)}


def _members(named: Named, globs: Sequence[str], outputs: set[str]) -> list[Named]:
    are_folders = bool(globs) and globs[0].endswith("/")
    patterns = [glob.rstrip("/") for glob in globs]
    scan = Scan(patterns, [], lambda path: are_folders or format_table.of_folder(Path(path)))
    scan.allows_broken_links = True  # each is a sample that is refused, while the others go on
    paths = [str(named.path / path) for _, path, _ in scan.files(str(named))]
    paths = [path for path in paths if not outputs or os.path.realpath(path) not in outputs]
    left_out = {index for path in paths for index in indexes.of(path)}
    found = [
        Named(Path(path), "folder" if os.path.isdir(path) else "file")
        for path in paths
        if path not in left_out and (not are_folders or os.path.isdir(path))
    ]
    if not found:
        what = f"nothing that matches {' or '.join(globs)}" if globs else "no file"
        raise InputError(f"The folder {named} is empty: it holds {what}.")
    return found


def _two_in_a_row(names: Sequence[Named]) -> list[list[Named]]:
    if partners.are_listed_by_side([named.path for named in names]):
        raise UsageError(
            f"--each with --paired takes each two files in a row, so {names[0]} would go with "
            f"{names[1]}. By its name it goes with {names[len(names) // 2]}. Name the files pair "
            "by pair, or give their folder with two --glob patterns."
        )
    return [list(pair) for pair in zip(names[::2], names[1::2], strict=True)]


def _paired(firsts: Sequence[Named], seconds: Sequence[Named]) -> list[list[Named]]:
    if twice := set(firsts) & set(seconds):
        raise UsageError(
            f"{twice.pop()} is on both sides of the pairs. Narrow the --glob patterns."
        )
    pairs = [list(pair) for pair in zip(firsts, seconds, strict=False)]
    odd = partners.mismatch((one.path, other.path) for one, other in pairs)
    if len(firsts) != len(seconds):
        spare = [*firsts[len(pairs) :], *seconds[len(pairs) :]]
        counts = f"{console.count(len(firsts), 'first file')} and {len(seconds):,} second"
        hint = odd or f"{spare[0]} has no partner"
        raise InputError(f"There are {counts}, so they cannot be paired. {hint}.")
    if odd:
        raise InputError(
            f"{odd}. If a file is missing, add it; if not, name the files pair by pair."
        )
    return pairs


def _named(groups: list[list[Named]]) -> list[Found]:
    found: dict[str, Found] = {}
    for group in groups:
        name = name_of(group[0])
        if name in found:
            raise UsageError(
                f"{found[name].inputs[0]} and {group[0]} would both be the sample {name!r}, and "
                "have one output. Rename one, or leave it out with --glob."
            )
        if not name.strip("."):
            raise UsageError(f"{group[0]} has no name but its extension. Rename it.")
        found[name] = Found(name, group)
    return list(found.values())
