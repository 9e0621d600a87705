"""Find the samples of --each among the inputs, and give each sample a name."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from gpushard.base import InputError, UsageError, console
from gpushard.base.remote import urls
from gpushard.formats import format_table
from gpushard.job import Job
from gpushard.job.sheet_rows import Row
from gpushard.splitter import partners, planning
from gpushard.splitter.datasets import sheets
from gpushard.splitter.folders import indexes
from gpushard.splitter.folders.scan import Scan
from gpushard.splitter.input_names import NamedInput, real_name
from gpushard.splitter.options import SplitOptions


@dataclass(frozen=True)
class FoundSample:
    """A sample that was found among the inputs."""

    name: str
    #: One input, or two with --paired. A pattern in a sheet may give any number.
    inputs: list[NamedInput]
    #: With --sheet, the values for `SplitOptions.row` and `SplitOptions.row_files`.
    row: Row | None = None
    row_files: Mapping[str, Sequence[int]] | None = None


def find_samples(job: Job, names: Sequence[NamedInput], options: SplitOptions) -> list[FoundSample]:
    """Return the samples in order.

    A named file is one sample, and a named folder gives one sample for each file in it. If a --glob
    pattern ends with a slash, the matching subfolders are the samples instead.
    """
    if options.from_sheet:
        return _samples_of_sheet(job, names[0], options)
    if any(named.kind == "pipe" for named in names):
        raise UsageError("--each names its outputs after files, so it cannot read a pipe.")
    all_globs = options.glob or ()
    folder_globs = [glob for glob in all_globs if glob.endswith("/")]
    globs = folder_globs or all_globs
    has_folders = any(map(_is_folder_of_samples, names))
    if globs and not has_folders:
        raise UsageError("--glob applies only to folders.")
    outputs = planning.all_written_outputs(job) if has_folders else set()
    if not options.paired:
        groups = [[member] for named in names for member in _expand(named, globs, outputs)]
    elif not has_folders and len(names) % 2 == 0:
        groups = _pair_neighbours(names)
    else:
        groups = _pair_folders(names, globs, outputs)
    # With --paired, the samples are named after the members of the first folder.
    searched = filter(_is_folder_of_samples, names[:1] if options.paired else names)
    return name_samples(groups, list(searched))


def globs_within_samples(options: SplitOptions) -> tuple[str, ...] | None:
    """Return the --glob patterns that choose the files within each sample, or None.

    For example, with `--glob 'run*/' --glob '*.fast5'`, the folders `run*` are the samples and the
    result is ("*.fast5",). If no pattern ends with a slash, the result is None.
    """
    if options.from_sheet:
        return options.glob
    globs = options.glob or ()
    file_globs = tuple(glob for glob in globs if not glob.endswith("/"))
    has_folder_globs = len(file_globs) < len(globs)
    return file_globs if file_globs and has_folder_globs else None


def _sample_name(named: NamedInput) -> str:
    path = PurePath(os.path.abspath(named.path))
    return path.name if _is_folder_of_samples(named) else partners.bare_name(path)


def _is_folder_of_samples(named: NamedInput) -> bool:
    """Return whether an input is an ordinary folder, and not a folder format such as Zarr."""
    return named.kind == "folder" and not format_table.detect_folder(named.folder)


def _expand(named: NamedInput, globs: Sequence[str], outputs: set[str]) -> list[NamedInput]:
    """Return the members of a folder of samples, or any other input by itself.

    Index files, and the paths in `outputs`, are not members.
    """
    if not _is_folder_of_samples(named):
        return [named]
    wants_folders = bool(globs) and globs[0].endswith("/")
    scan = Scan(
        [glob.rstrip("/") for glob in globs],
        excluded=[],
        counts_as_file=lambda folder: wants_folders or format_table.detect_folder(folder),
        # A broken link becomes a sample that is rejected later, so the other samples still run.
        allows_broken_links=True,
    )
    candidates = [NamedInput.at(found.place) for found in scan.files(named.folder)]
    if scan.hidden_count:
        hidden = console.count(scan.hidden_count, "name")
        console.notice(f"In {named}, skipped {hidden} beginning with a dot.")
    if outputs:
        candidates = [member for member in candidates if real_name(str(member)) not in outputs]
    index_files = {index for member in candidates for index in indexes.index_names(str(member))}
    members = [
        member
        for member in candidates
        if str(member) not in index_files and (member.kind == "folder" or not wants_folders)
    ]
    if not members:
        content = f"nothing that matches {' or '.join(globs)}" if globs else "no file"
        raise InputError(f"The folder {named} is empty: it holds {content}.")
    return members


def _pair_neighbours(names: Sequence[NamedInput]) -> list[list[NamedInput]]:
    """Pair the first file with the second, the third with the fourth, and so on."""
    if partners.are_listed_by_side([named.path for named in names]):
        raise UsageError(
            f"--each with --paired pairs consecutive files, so {names[0]} would go with "
            f"{names[1]}. Judging by its name, it goes with {names[len(names) // 2]}. Name the "
            "files pair by pair, or give their folder with two --glob patterns."
        )
    return [list(pair) for pair in zip(names[::2], names[1::2], strict=True)]


def _pair_folders(
    names: Sequence[NamedInput], globs: Sequence[str], outputs: set[str]
) -> list[list[NamedInput]]:
    """Pair the members of two folders, or the members of one folder that match two patterns."""
    has_two_sides = len(names) == 2 or (len(names) == 1 and len(globs) == 2)
    if not has_two_sides or not all(map(_is_folder_of_samples, names)):
        raise UsageError(
            "--each with --paired takes two folders, one folder with two --glob patterns, or an "
            "even number of files."
        )
    has_glob_per_side = len(globs) == 2
    firsts = _expand(names[0], [globs[0]] if has_glob_per_side else globs, outputs)
    seconds = _expand(names[-1], [globs[1]] if has_glob_per_side else globs, outputs)
    return _pair_in_order(firsts, seconds)


def _pair_in_order(
    firsts: Sequence[NamedInput], seconds: Sequence[NamedInput]
) -> list[list[NamedInput]]:
    """Pair two lists by position. Raise an error if their lengths or their names do not match."""
    if on_both_sides := set(firsts) & set(seconds):
        raise UsageError(
            f"{on_both_sides.pop()} is on both sides of the pairs. Narrow the --glob patterns."
        )
    pairs = [list(pair) for pair in zip(firsts, seconds, strict=False)]
    mismatch = partners.describe_mismatch((first.path, second.path) for first, second in pairs)
    if len(firsts) != len(seconds):
        unpaired = [*firsts[len(pairs) :], *seconds[len(pairs) :]]
        first_count = console.count(len(firsts), "first file")
        second_count = console.count(len(seconds), "second file")
        hint = mismatch or f"{unpaired[0]} has no partner"
        raise InputError(
            f"There are {first_count} and {second_count}, so they cannot be paired. {hint}."
        )
    if mismatch:
        raise InputError(
            f"{mismatch}. If a file is missing, add it. Otherwise, name the files pair by pair."
        )
    return pairs


def name_samples(
    groups: list[list[NamedInput]], searched: Sequence[NamedInput] = ()
) -> list[FoundSample]:
    """Name each group of inputs after its first input. Reject empty and repeated names.

    If any names are the same, all samples are named by their folders. `searched` holds the folders
    in which the inputs were found.
    """
    firsts = [group[0] for group in groups]
    names = list(map(_sample_name, firsts))
    if len(set(names)) < len(names):
        names = _names_by_folders(firsts, names, searched)
    samples: dict[str, FoundSample] = {}
    for name, group in zip(names, groups, strict=True):
        if name in samples:
            raise UsageError(
                f"{samples[name].inputs[0]} and {group[0]} would both be the sample {name!r}, and "
                "would share one output. Rename one of them, or name the samples with --sheet."
            )
        if not name.strip("."):
            raise UsageError(f"{group[0]} has no name but its extension. Rename it.")
        samples[name] = FoundSample(name, group)
    return list(samples.values())


def _names_by_folders(
    inputs: Sequence[NamedInput], own_names: Sequence[str], searched: Sequence[NamedInput]
) -> list[str]:
    """Join each input's folders and own name, without what all inputs begin or end with.

    So run/liver/pass/reads.fq and run/brain/pass/reads.fq are liver and brain. The folders below a
    searched folder are kept even if all inputs share them, which makes later renames rarer.
    """
    folders = [PurePath(os.path.abspath(named.path)).parent for named in inputs]
    top = os.path.commonpath([*folders, *(os.path.abspath(named.path) for named in searched)])
    all_parts = [
        [*folder.relative_to(top).parts, name]
        for folder, name in zip(folders, own_names, strict=True)
    ]
    while min(map(len, all_parts)) > 1 and len({parts[-1] for parts in all_parts}) == 1:
        for parts in all_parts:
            parts.pop()
    return ["_".join(parts) for parts in all_parts]


def _samples_of_sheet(job: Job, sheet: NamedInput, options: SplitOptions) -> list[FoundSample]:
    outputs = planning.all_written_outputs(job)
    samples = []
    named_urls = []
    for sample in sheets.read(sheet, outputs, paired=options.paired):
        paths = (os.path.realpath(cell) for cell in sample.other_cells if os.path.isfile(cell))
        row_files = {path: file_stamp(path) for path in paths if path not in outputs}
        samples.append(FoundSample(sample.name, sample.inputs, sample.row, row_files))
        named_urls += urls.storage_urls_in(" ".join(sample.other_cells))
    if named_urls:
        console.warn(
            f"objects that the other cells of {sheet} name, such as {named_urls[0]}, are not "
            "watched. If one changes, use --restart."
        )
    return samples


def file_stamp(path: str) -> list[int]:
    """Return the size and modification time of a file that a cell names, or [] if it is gone."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return []
    return [status.st_size, status.st_mtime_ns]
