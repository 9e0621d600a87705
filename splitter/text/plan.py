"""Plan text inputs: shards are byte ranges that begin and end between records."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from gpushard.base import InputError, console
from gpushard.base.storage import PIPE
from gpushard.formats import format_table, sam, vcf
from gpushard.formats.text import BOM, FramingError
from gpushard.formats.text_layout import Layout
from gpushard.job import Input, Job, Plan, Shard, inputs
from gpushard.job.plan_details import TextDetails
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions, apportion, report_empty
from gpushard.splitter.text import cuts
from gpushard.splitter.text.dialect import (
    HEAD_BYTES,
    detect,
    has_thin_header,
    may_have_numbered_header,
)
from gpushard.splitter.text.file import TextFile

_QUOTED = 1000


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    options.allow_only("text", "group_by", "header", "format", "keep_blank_lines")
    entries, files = zip(
        *(_prepare(job, named, options, folder / f"{n}.gz") for n, named in enumerate(names)),
        strict=True,
    )
    sizes = [file.size for file in files]
    counts = apportion(options.shard_count(sum(sizes)), sizes)
    cut = _cut_all(files, counts, options)
    layouts = [layout for layout, _ in cut]
    shards = [
        Shard(number, start, stop, stop - start)
        for number, (_, bounds) in enumerate(cut)
        for start, stop in pairwise(bounds)
    ]
    if filled := [(file, one) for file, (one, bounds) in zip(files, cut, strict=True) if bounds]:
        _check_headers(filled)
        console.info(f"Read as {filled[0][1].format}, with {_header(filled[0][1])}.")
        report_empty([file for file, (_, bounds) in zip(files, cut, strict=True) if not bounds])
    else:
        shards = [options.empty_shard(0, files[0].size, _emptiness(files[0], layouts[0]))]
    for file, layout in zip(files, layouts, strict=True):
        _quote_set_aside(file, layout)
    packs = {
        str(number): (str(file.copy.relative_to(job.all_prepared)), file.size)
        for number, file in enumerate(files)
        if file.copy
    }
    details = TextDetails(layouts, packs)
    return Plan("bytes", entries, options.given(), details, tuple(shards))


def _check_headers(filled: Sequence[tuple[TextFile, Layout]]) -> None:
    first_file, first = filled[0]
    for file, layout in filled:
        if layout.has_header != first.has_header or (
            layout.names and first.names and layout.names != first.names
        ):
            raise InputError(
                f"{file} and {first_file} cannot form one dataset: their headers differ "
                f"({_header(layout)}, against {_header(first)})."
            )


def _emptiness(file: TextFile, layout: Layout) -> str:
    if layout.has_header:
        return f"{file} is empty: it holds a header and no records."
    problem = f"{file} is empty: it holds no records."
    if layout.data_start:
        problem += " If its lines that begin with # are records, say --format lines."
    return problem


def _cut_all(
    files: Sequence[TextFile], counts: Sequence[int], options: SplitOptions
) -> list[tuple[Layout, list[int]]]:
    """A file of one line cannot show whether that is a header, so the others are asked first."""
    only_lines = [_only_line(file) for file in files]
    cut = {
        number: _cut(files[number], counts[number], options)
        for number, line in enumerate(only_lines)
        if line is None
    }
    headed = [layout for layout, _ in cut.values() if layout.has_header]
    for number, line in enumerate(only_lines):
        if line is None:
            continue
        if headed and headed[0].cells(line) == list(headed[0].names):
            cut[number] = replace(headed[0], header_start=0, data_start=files[number].size), []
        else:
            cut[number] = _cut(files[number], counts[number], options)
    return [cut[number] for number in range(len(files))]


def _only_line(text: TextFile) -> bytes | None:
    if text.size > HEAD_BYTES:
        return None
    with text.open() as file:
        content = file.read(text.size).rstrip(b"\r\n")
    return None if b"\n" in content else content


def _prepare(job: Job, named: Named, options: SplitOptions, copy: Path) -> tuple[Input, TextFile]:
    entry = inputs.fingerprint(job, named.path) if named.kind == "file" else None
    if entry and not ((format := format_table.of_file(named.path)) and format.compression):
        return entry, TextFile(entry.path, entry.size)
    from gpushard.splitter.text import gzip_copy

    file = TextFile(str(named), 0, copy)
    copy.parent.mkdir(parents=True, exist_ok=True)
    if entry is None or entry.size > 1e8:
        console.info(f"Reading {file} through, into a compressed copy in the job folder.")
    size, checksum = gzip_copy.write(
        named, copy, lambda head: detect(head, file, options, whole=False)
    )
    return entry or Input(PIPE, PIPE, size, 0, checksum, "pipe"), replace(file, size=size)


def _cut(text: TextFile, count: int, options: SplitOptions) -> tuple[Layout, list[int]]:
    """Return the layout and the bounds of the shards. A file without records has no bounds."""
    size = text.size
    with text.open() as file:
        head = file.read(HEAD_BYTES)
        # Comments or a header can be long: look until some rows have been seen.
        while len(head) < min(size, 1 << 26) and b"\0" not in head and _rows(head) < 5:
            head += file.read(3 * len(head))
        layout = detect(head, text, options, whole=len(head) == size)
        if options.header is None and layout.has_header and has_thin_header(head, layout):
            console.warn(
                f"the first row of {text} is taken for {_header(layout)} on thin evidence, and "
                "gets no result. If it is a record, say --no-header; if not, --header."
            )
        is_headless = options.header is None and not layout.has_header
        if is_headless and may_have_numbered_header(head, layout):
            console.warn(
                f"the first row of {text} is taken for a record, though it has rising whole "
                "numbers above decimals. If it is a header, say --header; if not, --no-header."
            )
        rest = head[layout.data_start :].removeprefix(BOM)
        if len(head) == size and not (rest if layout.keep_blank else rest.strip()):
            return layout, []
        try:
            if options.shard_records:
                bounds = cuts.every(file, layout, size, options.shard_records)
            else:
                bounds = cuts.find(file, layout, size, count, read_through=bool(options.format))
        except FramingError as error:
            raise InputError(f"{text.locate(error.offset)}: {error}.") from None
    return layout, bounds


def _quote_set_aside(text: TextFile, layout: Layout) -> None:
    """Show the lines that are taken for comments or titles, so that a wrong guess is seen."""
    with text.open() as file:
        lines = [line for line in file.read(layout.header_start).splitlines() if line.strip()]
    if not lines:
        return
    if sam.HEADER_LINE.match(lines[0]) or lines[0].startswith(vcf.START):
        console.info(f"{text} begins with a header of {console.count(len(lines), 'line')}.")
        return
    shown = [f"  {console.excerpt(line, 100)}" for line in lines[:_QUOTED]]
    shown += [f"  and {len(lines) - _QUOTED:,} more"] * (len(lines) > _QUOTED)
    console.info(
        f"These lines at the top of {text} are taken for comments or titles, and are not records. "
        "If they are meant to be, split with --format lines.\n" + "\n".join(shown)
    )


def _rows(head: bytes) -> int:
    return head.count(b"\n") - head.count(b"\n#") - head.count(b"\n@SQ\t")


def _header(layout: Layout) -> str:
    return (
        f"the header {console.excerpt(', '.join(layout.names), 200)}"
        if layout.names
        else "no header"
    )
