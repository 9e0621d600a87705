"""The table of input kinds. A kind's modules are imported only when a plan needs that kind."""

from collections.abc import Callable
from pathlib import Path

from gpushard.base import InputError, UsageError
from gpushard.base.remote.files import map_files
from gpushard.formats import format_table
from gpushard.formats.format_table import Format
from gpushard.interfaces.source import Source
from gpushard.job import Job, Plan
from gpushard.splitter import copies
from gpushard.splitter.input_names import NamedInput, any_remote
from gpushard.splitter.options import WEBDATASET, SplitOptions

#: A function that plans a dataset. The last argument is a folder that does not exist yet. The
#: planner may create that folder for files that the plan refers to.
Planner = Callable[[Job, list[NamedInput], SplitOptions, Path], Plan]
InputKind = tuple[Planner, type[Source]]


def _text() -> InputKind:
    from gpushard.splitter.text import plan, source

    return plan.make_plan, source.TextSource


def _arrays() -> InputKind:
    from gpushard.splitter.arrays import plan, source

    return plan.make_plan, source.ArraySource


def _files() -> InputKind:
    from gpushard.splitter.folders import plan, source

    return plan.make_plan, source.FilesSource


def _objects() -> InputKind:
    from gpushard.splitter.folders import objects, plan

    return plan.make_plan, objects.ObjectSource


def _webdataset() -> InputKind:
    from gpushard.splitter.tars import plan, source

    return plan.make_plan, source.TarSource


def _tiles() -> InputKind:
    from gpushard.splitter.tiles import plan, source

    return plan.make_plan, source.TileSource


def _table() -> InputKind:
    from gpushard.splitter.tables import plan, source

    return plan.make_plan, source.TableSource


def _packed() -> InputKind:
    from gpushard.splitter import packed

    return packed.make_plan, packed.PackedSource


#: The function that imports each input kind. The keys are the values of `Plan.kind`.
_KINDS = {
    "text": _text,
    "arrays": _arrays,
    "files": _files,
    "objects": _objects,
    "webdataset": _webdataset,
    "tiles": _tiles,
    "table": _table,
    "packed": _packed,
}
#: The kinds that read a remote input by range. The other kinds read a copy in the job folder.
_READ_BY_RANGE = ("text", "objects", "webdataset", "table")


def make_plan(job: Job, names: list[NamedInput], options: SplitOptions, folder: Path) -> Plan:
    """Plan the inputs with the planner for their kind. Reject inputs of different kinds."""
    are_remote = any_remote(names)
    kinds = map_files(lambda named: _detect_kind(job, named, options), names, are_remote=are_remote)
    example_by_kind = dict(zip(kinds, names, strict=True))
    if len(example_by_kind) > 1:
        mixed = " and ".join(f"{named} is {kind}" for kind, named in example_by_kind.items())
        raise InputError(f"The inputs of one job must be of one kind, but {mixed}.")
    (kind,) = example_by_kind
    planner, _ = _KINDS[kind]()
    if not are_remote or kind in _READ_BY_RANGE:
        return planner(job, names, options, folder)
    plan = planner(job, copies.fetch(names, folder), options, folder)
    return copies.with_origins(plan, names)


def open_source(job: Job, plan: Plan) -> Source:
    """Return the source for a plan whose kind is in this table."""
    _, source_class = _KINDS[plan.kind]()
    return source_class(job, plan)


def _detect_kind(job: Job, named: NamedInput, options: SplitOptions) -> str:
    """Return the input's key in `_KINDS`. Raise an error if the input cannot be split."""
    if options.is_tiled:
        return "tiles"
    if options.format == WEBDATASET:
        if named.kind == "pipe":
            raise UsageError("A WebDataset cannot be read from a pipe. Name its tars.")
        return "webdataset"
    if named.kind == "pipe":
        return "text"
    format = _detect_format(named, options)
    whole_files = "objects" if named.remote else "files"
    if format is format_table.HDF5 and _holds_reads(named, options):
        return whole_files
    if format and format.arrays:
        return "arrays"
    if format and format.volume:
        raise UsageError(
            f"{named} is an image or volume. Choose how to cut it into tiles, for example with "
            "--tile 128 --halo 16."
        )
    if format and format.is_one_record and job.sample:
        return whole_files
    if format and format.is_opaque:
        raise format_table.unsupported_input_error(str(named), format)
    if named.inner:
        raise InputError(f"{named} is not an HDF5 file, so it has no {named.inner}.")
    forced_format = format_table.find_by_name(options.format or "")
    if (format and format.table) or (forced_format and forced_format.table):
        return "table"
    if named.kind == "folder":
        return whole_files
    if format and format.packed:
        return "packed"
    return "text"


def _detect_format(named: NamedInput, options: SplitOptions) -> Format | None:
    if named.kind != "folder":
        return format_table.detect_file(named.file)
    format = format_table.detect_folder(named.folder)
    is_plain_folder = options.glob and format and not format.volume  # The user chooses its files.
    return None if is_plain_folder else format


def _holds_reads(named: NamedInput, options: SplitOptions) -> bool:
    """Return whether an HDF5 input is a fast5 file that is to be passed on whole.

    A fast5 file with only a raw signal is not, because that signal can be read as an array.
    """
    if named.path.suffix.lower() != ".fast5" or named.inner or options.dataset:
        return False
    if named.remote:  # To read a remote file's signal, the user must name that dataset.
        return True
    from gpushard.formats import hdf5

    with hdf5.open_for_reading(named.path) as file:
        return "Analyses" in file
