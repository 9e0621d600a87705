"""Choose the writer of an output, by the kind of the results and by the output's name."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath

from gpushard.base import Error, UsageError, storage
from gpushard.formats import kinds as formats
from gpushard.job import ResultKind
from gpushard.merger import folder, text
from gpushard.merger.results import Merge, Result


def write(merge: Merge) -> tuple[int, str]:
    """Returns the size and checksum of what was written."""
    results, path, name = merge.results, merge.draft, merge.name
    kind, filled = _agreed(results)
    format = formats.for_name(name)
    if kind == ResultKind.TILE:
        from gpushard.merger.volumes import assembly

        assembly.write(merge)
    elif results[0].receipt.kind == ResultKind.FOLDER:
        folder.write(results, path)
    elif format.arrays:
        from gpushard.merger import arrays

        if kind not in (ResultKind.ARRAYS, None):
            raise UsageError(
                f"The results are {kind}, and a {PurePath(name).suffix} file needs arrays. They "
                "are kept: merge them into another kind of file, such as .tsv."
            )
        format.require()
        arrays.write(filled, path, format, merge.provenance)
    elif format.compression and not (
        kind == ResultKind.BYTES and formats.of_file(filled[0].path) is format
    ):
        format.require()
        plain = as_text(results, PurePath(name).stem)
        return text.write_chunks(format.compression().compressed(plain), path)
    else:
        return text.write_chunks(as_text(results, name), path)
    return storage.measure(path)


def as_text(results: Sequence[Result], name: str) -> Iterator[bytes]:
    kind, filled = _agreed(results)
    if kind != ResultKind.ARRAYS:
        return text.joined(results)
    from gpushard.merger import table

    return table.joined(filled, formats.for_name(name).delimiter.encode())


def _agreed(results: Sequence[Result]) -> tuple[str | None, list[Result]]:
    """The kind of the results, and those that show it: an empty one agrees with any kind."""
    filled = [one for one in results if one.receipt.size]
    filled = [
        one for one in filled if one.receipt.records_out or one.receipt.kind == ResultKind.BYTES
    ] or filled
    kinds = [ResultKind.ARRAYS if one.format else one.receipt.kind for one in filled]
    for result, kind in zip(filled, kinds, strict=True):
        if kind != kinds[0]:
            raise Error(
                f"The results disagree: that of shard {result.receipt.shard} is {kind}, but "
                f"that of shard {filled[0].receipt.shard} is {kinds[0]}."
            )
    return next(iter(kinds), None), filled
