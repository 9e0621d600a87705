"""Plan WebDataset tars. A shard is a range of bytes that begins and ends between samples."""

import io
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from gpushard.base import InputError, console, reading, storage
from gpushard.base.remote import files
from gpushard.base.remote.files import File
from gpushard.base.remote.streams import ReadingOrder
from gpushard.formats import format_table, webdataset
from gpushard.formats.format_table import Format
from gpushard.job import Job, Plan, Shard
from gpushard.job.plan_details import TarDetails
from gpushard.splitter import file_sets
from gpushard.splitter.file_sets import ListedFile
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions, apportion, report_empty

#: Tars up to this size are cut by reading all of their headers. Larger tars are cut by seeking.
_MAX_WALKED_LOCAL_BYTES = 1 << 27
_MAX_WALKED_REMOTE_BYTES = 1 << 18


class _CutTar(NamedTuple):
    """How one tar is cut into shards."""

    #: The offset of each shard, followed by the tar's size. It is empty if the tar has no samples.
    bounds: list[int]
    #: The tar's entry in `TarDetails.expected_extensions`, if it needs one.
    expected_extension: str | None = None


@contextmanager
def opened(file: File, name: str, order: ReadingOrder = ()) -> Iterator[BinaryIO]:
    """Open a tar, and report its faults as those of the input `name`."""
    try:
        with io.BufferedReader(cast(io.RawIOBase, files.open_file(file, order))) as stream:
            yield stream
    except webdataset.TarError as error:
        raise InputError(f"{name} {error}.") from None


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Plan tars, and folders of tars, as one dataset. Compressed tars are copied into `folder`."""
    has_folders = any(named.kind == "folder" for named in names)
    options.allow_only("a WebDataset", "format", *(["glob"] if has_folders else []))
    entries, members = file_sets.list_inputs(job, names, options)
    are_remote = file_sets.any_remote(members)
    tars = list(
        files.map_files(lambda member: _plain_tar(member, folder), members, are_remote=are_remote)
    )
    sizes = list(map(files.size_of, tars))
    shard_counts = apportion(options.shard_count(sum(sizes)), sizes)

    def cut(position: int) -> _CutTar:
        name = str(members[position].file)
        return _cut(tars[position], name, shard_counts[position], options)

    all_cuts = files.map_files(cut, range(len(tars)), are_remote=are_remote)
    cut_members = list(zip(members, all_cuts, strict=True))
    shards = [
        Shard(member.number, start, stop, stop - start)
        for member, cut_tar in cut_members
        for start, stop in pairwise(cut_tar.bounds)
    ]
    if shards:
        console.info(f"Read as a WebDataset of {console.count(len(tars), 'tar')}.")
        report_empty([member.file for member, cut_tar in cut_members if not cut_tar.bounds])
    else:
        shards = [options.empty_shard(0, 0, f"{names[0]} is empty: it holds no samples.")]
    copies = {
        str(member.number): str(Path(str(tar)).relative_to(job.all_prepared))
        for member, tar in zip(members, tars, strict=True)
        if tar != member.file
    }
    expected_extensions = {
        str(member.number): cut_tar.expected_extension
        for member, cut_tar in cut_members
        if cut_tar.expected_extension is not None
    }
    details = TarDetails(len(names), copies, expected_extensions or None)
    return Plan("bytes", tuple(entries), options.to_json(), details, tuple(shards))


def _plain_tar(member: ListedFile, folder: Path) -> File:
    """Return a member itself or, if it is compressed, a decompressed copy in `folder`."""
    tar = member.file
    with files.open_file(tar) as stream:
        head = stream.read(webdataset.BLOCK_BYTES)
    if compression := format_table.detect_compression(head):
        tar = folder / f"{member.number}.tar"
        _decompress(member.file, compression, tar)
        with open(tar, "rb") as stream:
            head = stream.read(webdataset.BLOCK_BYTES)
    if head != bytes(webdataset.BLOCK_BYTES) and not webdataset.is_header(head):
        raise file_sets.wrong_format_error(member, "a tar", ".tar")
    return tar


def _decompress(file: File, format: Format, copy: Path) -> None:
    assert format.compression
    format.require()
    console.notice(f"Copying {file} into the job folder, once, because it is compressed.")
    copy.parent.mkdir(parents=True, exist_ok=True)
    with reading(file), files.open_whole(file) as compressed, open(copy, "xb") as plain:
        plain.writelines(format.compression().decompressed(compressed, storage.CHUNK))


def _cut(tar: File, name: str, shard_count: int, options: SplitOptions) -> _CutTar:
    """Cut a tar between samples, into about `shard_count` shards or by --shard-records."""
    size = files.size_of(tar)
    targets = [size * step // shard_count for step in range(1, shard_count)]
    max_walked = _MAX_WALKED_LOCAL_BYTES if isinstance(tar, Path) else _MAX_WALKED_REMOTE_BYTES
    with opened(tar, name) as stream:
        webdataset.check_end(stream, size)
        samples = webdataset.samples(stream, 0, size)
        first_sample = next(samples, None)
        if first_sample is None:
            return _CutTar(bounds=[])
        starts = (sample.start for sample in samples)
        expected_extension = None
        if options.shard_records:
            cuts = list(islice(starts, options.shard_records - 1, None, options.shard_records))
        elif size <= max_walked:
            cuts = _first_after_each(targets, list(starts))
        else:
            cuts = list(_cuts_by_seeking(stream, targets, size))
            if cuts:
                # A label or a caption varies less in its extension than an image does.
                expected_extension = first_sample.extension_of_smallest_file
    return _CutTar([0, *cuts, size], expected_extension)


def _first_after_each(targets: list[int], starts: list[int]) -> list[int]:
    positions = {bisect_left(starts, target) for target in targets}
    return [starts[position] for position in sorted(positions) if position < len(starts)]


def _cuts_by_seeking(stream: BinaryIO, targets: list[int], size: int) -> Iterator[int]:
    previous_cut = 0
    for target in targets:
        if target <= previous_cut:
            continue
        cut = webdataset.next_sample_start(stream, target, size)
        if cut is None:
            return
        yield cut
        previous_cut = cut
