"""Which writer makes an output, by the kind of the results and the output's extension."""

from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path, PurePath

from gpushard.base import storage
from gpushard.base.errors import Error, UsageError
from gpushard.formats import kinds as formats
from gpushard.job.plan import Plan
from gpushard.merger import folder, text
from gpushard.merger.options import MergeOptions
from gpushard.merger.results import Result

_FAMILIES = {"hdf5": "arrays", "npy": "arrays", "bytes": "binary"}
_COMPRESSED = (".gz", ".bgz")
_ARRAY_WRITERS = {".npy": "write_npy", **dict.fromkeys((".h5", ".hdf5", ".hdf"), "write_hdf5")}


def write(
    plan: Plan,
    results: Sequence[Result],
    path: Path,
    name: str,
    options: MergeOptions,
    provenance: Mapping[str, object],
) -> tuple[int, str]:
    """Write to `path` what belongs in an output called `name`. Returns its size and checksum."""
    family, filled = _family(results)
    suffix = PurePath(name).suffix.lower()
    if family == "tile":
        from gpushard.merger.volumes import assembly

        assembly.write(plan, results, path, name, options, provenance)
    elif results[0].receipt.kind == "folder":
        folder.write(results, path, provenance)
    elif suffix in _ARRAY_WRITERS:
        if family not in ("arrays", None):
            raise UsageError(
                f"The results are {family}, and a {suffix} file needs arrays. They are kept: "
                "merge them into another kind of file, such as .tsv."
            )
        writer = getattr(import_module("gpushard.merger.arrays"), _ARRAY_WRITERS[suffix])
        writer(filled, path, provenance)
    elif suffix in _COMPRESSED and not (family == "binary" and _is_gzip(filled[0])):
        from gpushard.formats import bgzf

        return text.write_chunks(bgzf.compressed(as_text(results, PurePath(name).stem)), path)
    else:
        return text.write_chunks(as_text(results, name), path)
    return storage.measure(path)


def as_text(results: Sequence[Result], name: str) -> Iterator[bytes]:
    family, filled = _family(results)
    if family != "arrays":
        return text.joined(results)
    from gpushard.merger import table

    return table.joined(filled, b"," if name.lower().endswith(".csv") else b"\t")


def _family(results: Sequence[Result]) -> tuple[str | None, list[Result]]:
    """What the results are, and the parts that say so: an empty one agrees with any."""
    filled = [result for result in results if result.receipt.size]
    filled = [
        result for result in filled if result.receipt.records_out or result.receipt.kind == "bytes"
    ] or filled
    families = [_FAMILIES.get(result.receipt.kind, result.receipt.kind) for result in filled]
    for result, family in zip(filled, families, strict=True):
        if family != families[0]:
            raise Error(
                f"The results disagree: that of shard {result.receipt.shard} is {family}, but "
                f"that of shard {filled[0].receipt.shard} is {families[0]}."
            )
    return next(iter(families), None), filled


def _is_gzip(result: Result) -> bool:
    return formats.of_file(result.path) == "gzip"
