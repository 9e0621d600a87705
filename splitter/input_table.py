"""The table of input kinds. Each kind's modules are imported only for a plan of that kind."""

from collections.abc import Callable
from pathlib import Path

from gpushard.base import InputError, UsageError
from gpushard.formats import format_table
from gpushard.interfaces.source import Source
from gpushard.job import Job, Plan
from gpushard.splitter.input_names import Named
from gpushard.splitter.options import SplitOptions

#: Its last argument is a folder that does not exist yet, for whatever the plan needs beside itself.
Planner = Callable[[Job, list[Named], SplitOptions, Path], Plan]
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


def _tiles() -> InputKind:
    from gpushard.splitter.tiles import plan, source

    return plan.make_plan, source.TileSource


def _table() -> InputKind:
    from gpushard.splitter.tables import plan, source

    return plan.make_plan, source.TableSource


def _packed() -> InputKind:
    from gpushard.splitter import packed

    return packed.make_plan, packed.PackedSource


#: By the name that a plan has as its `kind`.
_KINDS = {
    "text": _text,
    "arrays": _arrays,
    "files": _files,
    "tiles": _tiles,
    "table": _table,
    "packed": _packed,
}


def make_plan(job: Job, names: list[Named], options: SplitOptions, folder: Path) -> Plan:
    kind = "tiles" if options.is_tiled else None
    kinds = {kind or _kind_of(job, named, options): named for named in names}
    if len(kinds) > 1:
        mixed = " and ".join(f"{named} is {kind}" for kind, named in kinds.items())
        raise InputError(f"The inputs of one job must be of one kind, but {mixed}.")
    planner, _ = _KINDS[kinds.popitem()[0]]()
    return planner(job, names, options, folder)


def open_source(job: Job, plan: Plan) -> Source:
    """Return the source of one dataset. datasets/source.py has that of a whole job."""
    _, source = _KINDS[plan.kind]()
    return source(job, plan)


def _kind_of(job: Job, named: Named, options: SplitOptions) -> str:
    if named.kind == "pipe":
        return "text"
    is_folder = named.kind == "folder"
    format = format_table.of_folder(named.path) if is_folder else format_table.of_file(named.path)
    if format and format.arrays:
        return "arrays"
    if format and format.volume:
        raise UsageError(
            f"{named} is an image or volume. Say how to cut it, as in --tile 128 --halo 16."
        )
    if format and format.is_one_record and job.sample:
        return "files"
    if format and format.is_opaque:
        raise format_table.unsupported_input_error(str(named), format)
    if named.inner:
        raise InputError(f"{named} is not an HDF5 file, so it has no {named.inner}.")
    forced = format_table.named(options.format or "")
    if (format and format.table) or (forced and forced.table):
        return "table"
    return "files" if is_folder else "packed" if format and format.packed else "text"
