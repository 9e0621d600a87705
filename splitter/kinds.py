"""The table of input kinds. Each module is imported only for a plan of its kind."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from gpushard.base.errors import InputError, UsageError
from gpushard.formats import kinds as formats
from gpushard.interfaces.source import Source
from gpushard.job.paths import Job
from gpushard.job.plan import Plan
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions


@dataclass(frozen=True)
class _Kind:
    formats: tuple[str | None, ...]
    planner: str  # the module of this package that has its `make_plan`
    source: str  # a class in the module that is named like the kind


_KINDS = {
    "text": _Kind((None, "gzip", "pipe"), "text.plan", "text.source.TextSource"),
    "arrays": _Kind(("hdf5", "npy"), "arrays.source", "arrays.source.ArraySource"),
    "files": _Kind(("folder",), "folders.source", "folders.source.FilesSource"),
    "tiles": _Kind((), "tiles", "tiles.TileSource"),  # by --tile, whatever the format
}
_UNPACKERS = {"xz": "xzcat", "bzip2": "bzcat", "zstd": "zstdcat", "zip": "unzip -p"}


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    """`folder` does not exist yet. It is for whatever the plan needs beside itself."""
    kinds = {"tiles" if options.tile else _kind_of(named): named for named in names}
    if len(kinds) > 1:
        mixed = " and ".join(f"{named} is {kind}" for kind, named in kinds.items())
        raise InputError(f"The inputs of one job must be of one kind, but {mixed}.")
    module = import_module(f"gpushard.splitter.{_KINDS[kinds.popitem()[0]].planner}")
    plan: Plan = module.make_plan(job, names, options, folder)
    return plan


def open_source(job: Job, plan: Plan) -> Source:
    if plan.kind not in _KINDS:
        raise UsageError(f"{job.plan} is for {plan.kind!r} input, which needs a newer gpushard.")
    module, _, name = _KINDS[plan.kind].source.rpartition(".")
    source: Source = getattr(import_module(f"gpushard.splitter.{module}"), name)(job, plan)
    return source


def _kind_of(named: Named) -> str:
    found = formats.of_file(named.path) if named.kind == "file" else named.kind
    if found in ("mrc", "tiff") or (found == "folder" and formats.of_folder(named.path)):
        raise UsageError(
            f"{named} is an image or volume. Say how to cut it, as in --tile 128 --halo 16."
        )
    if found in _UNPACKERS:
        raise InputError(
            f"{named} is a {found} file, which gpushard does not read. If it holds text, pipe it "
            f"in: `{_UNPACKERS[found]} FILE | gpushard split -`."
        )
    if named.inner and found != "hdf5":
        raise InputError(f"{named} is not an HDF5 file, so it has no {named.inner}.")
    return next(name for name, kind in _KINDS.items() if found in kind.formats)
