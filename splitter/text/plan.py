"""Plan text inputs. A shard is a range of bytes that begins and ends between records."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

from gpushard.base import InputError, console
from gpushard.base.remote.files import map_files
from gpushard.base.storage import PIPE
from gpushard.formats import format_table, sam, vcf
from gpushard.formats.text import BOM, FramingError
from gpushard.formats.text_layout import Layout
from gpushard.job import Input, Job, Plan, Shard, inputs
from gpushard.job.plan_details import TextDetails
from gpushard.splitter.input_names import NamedInput
from gpushard.splitter.options import SplitOptions, apportion, report_empty
from gpushard.splitter.text import cuts
from gpushard.splitter.text.dialect import (
    HEAD_BYTES,
    detect_layout,
    has_thin_header,
    may_have_numbered_header,
)
from gpushard.splitter.text.file import TextFile

_MAX_COMMENTS_SHOWN = 1000
#: Copying a compressed input larger than this is slow, so the user is told about it.
_SLOW_BYTES = 1e8
#: A CSV file up to this size is always read in full. A larger file is first probed for quotes.
_ALWAYS_SCANNED_BYTES = 256_000_000
_ALWAYS_SCANNED_REMOTE_BYTES = 16_000_000
# To detect the layout, more of a file is read until this many rows or bytes have been seen.
_MIN_HEAD_ROWS = 5
_MAX_HEAD_BYTES = 1 << 26


class _CutFile(NamedTuple):
    """One input, with its detected layout and its cuts."""

    file: TextFile
    layout: Layout
    #: The offset of each shard, followed by the file's size. Empty if the file has no records.
    bounds: list[int]


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Plan text files as one dataset. Compressed and piped inputs are copied into `folder`."""
    options.allow_only("text", "group_by", "header", "format", "keep_blank_lines")
    entries = []
    files = []
    for number, named in enumerate(names):
        entry, file = _prepare(job, named, options, folder / f"{number}.gz")
        entries.append(entry)
        files.append(file)
    sizes = [file.size for file in files]
    shard_counts = apportion(options.shard_count(sum(sizes)), sizes)
    cut_files = _cut_all(files, shard_counts, options)
    shards = [
        Shard(number, start, stop, stop - start)
        for number, cut_file in enumerate(cut_files)
        for start, stop in pairwise(cut_file.bounds)
    ]
    if with_records := [cut_file for cut_file in cut_files if cut_file.bounds]:
        _check_headers(with_records)
        layout = with_records[0].layout
        console.info(f"Read as {layout.format}, with {_describe_header(layout)}.")
        report_empty([cut_file.file for cut_file in cut_files if not cut_file.bounds])
    else:
        problem = _describe_empty(files[0], cut_files[0].layout)
        shards = [options.empty_shard(0, files[0].size, problem)]
    for cut_file in cut_files:
        _report_leading_lines(cut_file.file, cut_file.layout)
    copies = {
        str(number): (str(file.copy.relative_to(job.all_prepared)), file.size)
        for number, file in enumerate(files)
        if file.copy
    }
    details = TextDetails([cut_file.layout for cut_file in cut_files], copies)
    return Plan("bytes", tuple(entries), options.to_json(), details, tuple(shards))


def _prepare(
    job: Job, named: NamedInput, options: SplitOptions, copy: Path
) -> tuple[Input, TextFile]:
    """Return an input's entry for the plan, and its text. Copy text that is not seekable."""
    entry = None
    if named.kind == "file":
        entry = inputs.fingerprint(job, named.file)
        format = format_table.detect_file(named.file)
        if not format or not format.compression:
            return entry, TextFile.of(entry)
    from gpushard.splitter.text import gzip_copy

    file = TextFile(str(named), 0, copy)
    copy.parent.mkdir(parents=True, exist_ok=True)
    if options.head_bytes:
        console.debug(f"Copying the start of {file} into the job folder.")
    elif named.remote:
        console.notice(f"Copying {file} into the job folder, once, because it is compressed.")
    elif entry is None or entry.size > _SLOW_BYTES:
        console.info(f"Reading {file} in full, to make a compressed copy in the job folder.")
    size, checksum = gzip_copy.write(
        named,
        copy,
        check_head=lambda head: detect_layout(head, file, options, is_whole=False),
        max_bytes=options.head_bytes,
    )
    if entry is None:
        entry = Input(PIPE, PIPE, size, 0, checksum, "pipe")
    return entry, replace(file, size=size)


def _cut_all(
    files: Sequence[TextFile], shard_counts: Sequence[int], options: SplitOptions
) -> list[_CutFile]:
    """Cut every file, and return the results in the same order.

    A file with a single line gives no evidence on whether that line is a header. Such files are
    cut last, and count as empty if their line is the header of the other files.
    """
    are_remote = any(file.remote for file in files)
    single_lines = list(map_files(_single_line, files, are_remote=are_remote))
    numbers = [number for number, line in enumerate(single_lines) if line is None]

    def cut(number: int) -> _CutFile:
        return _cut(files[number], shard_counts[number], options)

    by_number = dict(zip(numbers, map_files(cut, numbers, are_remote=are_remote), strict=True))
    layouts = (cut_file.layout for cut_file in by_number.values())
    with_header = next((layout for layout in layouts if layout.has_header), None)
    for number, line in enumerate(single_lines):
        if line is None:
            continue
        file = files[number]
        if with_header and with_header.cells(line) == list(with_header.names):
            layout = replace(with_header, header_start=0, data_start=file.size)
            by_number[number] = _CutFile(file, layout, [])
        else:
            by_number[number] = cut(number)
    return [by_number[number] for number in range(len(files))]


def _single_line(file: TextFile) -> bytes | None:
    """Return the content of a small file that has at most one line, and otherwise None."""
    if file.size > HEAD_BYTES:
        return None
    with file.open() as stream:
        content = stream.read(file.size).rstrip(b"\r\n")
    return None if b"\n" in content else content


def _cut(file: TextFile, shard_count: int, options: SplitOptions) -> _CutFile:
    """Detect a file's layout, and find the bounds of its shards."""
    with file.open() as stream:
        head = _read_head(stream, file.size)
        is_whole = len(head) == file.size
        layout = detect_layout(head, file, options, is_whole=is_whole)
        if options.header is None:
            _warn_if_header_is_doubtful(head, file, layout)
        data = head[layout.data_start :].removeprefix(BOM)
        if not layout.keep_blank:
            data = data.strip()
        if is_whole and not data:
            return _CutFile(file, layout, [])
        try:
            if options.shard_records:
                bounds = cuts.bounds_by_records(stream, layout, file.size, options.shard_records)
            else:
                max_scanned = _ALWAYS_SCANNED_REMOTE_BYTES if file.remote else _ALWAYS_SCANNED_BYTES
                always_scan = bool(options.format) or file.size <= max_scanned
                bounds = cuts.bounds_by_size(
                    stream, layout, file.size, shard_count, always_scan=always_scan
                )
        except FramingError as error:
            raise InputError(f"{file.locate(error.offset)}: {error}.") from None
    return _CutFile(file, layout, bounds)


def _read_head(stream: BinaryIO, size: int) -> bytes:
    """Read the start of a file. Comments or a header can be long, so read until rows appear."""
    head = stream.read(HEAD_BYTES)
    limit = min(size, _MAX_HEAD_BYTES)
    while len(head) < limit and b"\0" not in head and _count_rows(head) < _MIN_HEAD_ROWS:
        head += stream.read(3 * len(head))
    return head


def _count_rows(head: bytes) -> int:
    """Count the lines that are neither comments nor the @SQ lines of a SAM header."""
    return head.count(b"\n") - head.count(b"\n#") - head.count(b"\n@SQ\t")


def _warn_if_header_is_doubtful(head: bytes, file: TextFile, layout: Layout) -> None:
    if layout.has_header and has_thin_header(head, layout):
        console.warn(
            f"the first row of {file} is treated as {_describe_header(layout)} on weak evidence, "
            "and gets no result. If it is a record, use --no-header. If it is a header, use "
            "--header."
        )
    if not layout.has_header and may_have_numbered_header(head, layout):
        console.warn(
            f"the first row of {file} is treated as a record, but it may be a header: it has "
            "increasing whole numbers above columns of decimals. If it is a header, use --header. "
            "If it is a record, use --no-header."
        )


def _check_headers(cut_files: Sequence[_CutFile]) -> None:
    """Reject files whose headers differ from the first file's header."""
    first_file, first, _ = cut_files[0]
    for file, layout, _ in cut_files:
        names_differ = layout.names and first.names and layout.names != first.names
        if layout.has_header != first.has_header or names_differ:
            raise InputError(
                f"{file} and {first_file} cannot form one dataset: their headers differ "
                f"({_describe_header(layout)}, against {_describe_header(first)})."
            )


def _report_leading_lines(file: TextFile, layout: Layout) -> None:
    """Show the lines that are treated as comments or titles, so that a wrong guess is noticed."""
    with file.open() as stream:
        lines = [line for line in stream.read(layout.header_start).splitlines() if line.strip()]
    if not lines:
        return
    if sam.HEADER_LINE.match(lines[0]) or lines[0].startswith(vcf.MAGIC):
        console.info(f"{file} begins with a header of {console.count(len(lines), 'line')}.")
        return
    shown = [f"  {console.excerpt(line, 100)}" for line in lines[:_MAX_COMMENTS_SHOWN]]
    if len(lines) > _MAX_COMMENTS_SHOWN:
        shown.append(f"  and {len(lines) - _MAX_COMMENTS_SHOWN:,} more")
    console.notice(
        f"These lines at the top of {file} are treated as comments or titles, not as records. If "
        "they are records, split with --format lines.\n" + "\n".join(shown)
    )


def _describe_empty(file: TextFile, layout: Layout) -> str:
    if layout.has_header:
        return f"{file} is empty: it holds a header and no records."
    problem = f"{file} is empty: it holds no records."
    if layout.data_start:
        problem += " If its lines that begin with # are records, use --format lines."
    return problem


def _describe_header(layout: Layout) -> str:
    if not layout.names:
        return "no header"
    return f"the header {console.excerpt(', '.join(layout.names), 200)}"
