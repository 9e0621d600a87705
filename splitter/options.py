"""The flags that say how to cut the input, and the arithmetic of shard counts."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gpushard.base import InputError, UsageError, console, flags
from gpushard.base.flags import Options, Value
from gpushard.base.json_types import JsonObject
from gpushard.formats import format_table
from gpushard.formats.volumes.geometry import TileRequirements
from gpushard.job import Shard
from gpushard.job.sheet_rows import Row

MAX_SHARDS = 1_000_000
#: The options that set the size of the shards. At most one of them may be given.
SHARD_SIZE_OPTIONS = frozenset(("shards", "shard_size", "shard_records"))
#: The saved options that come from --sheet.
SHEET_OPTIONS = ("from_sheet", "row", "row_files")
#: The options that apply only to an input that is cut into tiles.
TILE_OPTIONS = frozenset(("halo", "align", "axes", "normalize", "pad", "series", "channels"))

# By default there is one shard for each 64 MB, but at least 16 and at most 400 shards. The limit of
# 400 is exceeded only to keep each shard at about 4 GB or less.
_DEFAULT_SHARD_BYTES = 64_000_000
_MIN_DEFAULT_SHARDS = 16
_MAX_DEFAULT_SHARDS = 400
_MAX_DEFAULT_SHARD_BYTES = 4_000_000_000

#: The value of --format for tars of samples. It is no format of its own, as any tar could be one.
WEBDATASET = "webdataset"
_FORMATS = [
    *(
        format.name
        for format in format_table.FORMATS
        if (format.framing or format.table) and not (format.folder_test or format.variant_of)
    ),
    WEBDATASET,
]

# `submit` splits the input on the login node, so it does not pass these flags on to its tasks.
flag = partial(flags.flag, submit="applied")


def _axis_lengths(metavar: str, minimum: int) -> Value:
    """Return the value type of a flag that takes lengths, such as 64, 64,256,256 or 256x256."""

    def parse(flag: str, value: object) -> tuple[int, ...]:
        text = str(flags.LIST.read(flag, value))
        items = re.split(r"\s*[,x]\s*", text.strip())
        if not all(re.fullmatch(r"[0-9]{1,9}", item) and int(item) >= minimum for item in items):
            raise UsageError(
                f"{flag} takes one whole number of at least {minimum}, or one for each axis (such "
                f"as 64,256,256), not {text!r}."
            )
        return tuple(map(int, items))

    return Value(metavar, parse)


def _parse_channels(flag: str, value: object) -> tuple[int, ...]:
    text = str(flags.LIST.read(flag, value))
    items = text.split(",")
    if not all(re.fullmatch(r"\s*[0-9]{1,9}\s*", item) for item in items):
        raise UsageError(
            f"{flag} takes comma-separated numbers counted from 0 (such as 0,2), not {text!r}."
        )
    return tuple(map(int, items))


def _parse_axes(flag: str, value: object) -> str:
    axes = str(value).upper()
    has_repeats = len(set(axes)) < len(axes)
    if has_repeats or not set("YX") <= set(axes) <= set("TCZYX"):
        raise UsageError(f"{flag} takes Y, X and any of T, C and Z (such as TZCYX), not {value!r}.")
    return axes


def _parse_normalisation(flag: str, value: object) -> str:
    """Return "zscore", or percentiles in a canonical form such as "percentile:1.0,99.8"."""
    if match := re.fullmatch(r"percentile:(\d+\.?\d*), ?(\d+\.?\d*)", str(value)):
        low, high = map(float, match.groups())
        if low < high <= 100:
            return f"percentile:{low},{high}"
    if value != "zscore":
        raise UsageError(
            f"{flag} takes zscore or two percentiles (such as percentile:1,99.8), not {value!r}."
        )
    return "zscore"


@dataclass(frozen=True)
class SplitOptions(Options):
    """The options that decide how the input is cut into shards."""

    heading = "Splitting"
    shards: int | None = flag(
        flags.number(1), "Number of shards. The default is from 16 to a few hundred."
    )
    shard_size: int | None = flag(
        flags.SIZE,
        "Size of each shard, such as 512MB or 2GiB.",
    )
    shard_records: int | None = flag(flags.number(1), "Number of records in each shard.")
    each: bool = flag(
        flags.SWITCH, "Treat each input, or each file of a folder, as a separate dataset."
    )
    paired: bool = flag(
        flags.SWITCH, "Cut two inputs at the same records, such as R1 and R2 reads."
    )
    group_by: str | None = flag(
        Value("COLUMN"),
        "Keep consecutive rows together if they have the same value in COLUMN. For a folder, "
        "`stem` makes one record of the files that differ only in their extension.",
    )
    header: bool | None = flag(
        flags.YES_OR_NO, "Treat the input's first row as a header, or as a record."
    )
    format: str | None = flag(
        flags.choice("FORMAT", *_FORMATS), f"Format of the input: {', '.join(_FORMATS)}."
    )
    keep_blank_lines: bool = flag(flags.SWITCH, "Treat blank lines as records.")
    allow_empty: bool = flag(
        flags.SWITCH, "Accept an empty input or sample, and write an empty output for it."
    )
    as_stored: bool = flag(
        flags.SWITCH, "Read an HDF5 file in another program's layout exactly as it is stored."
    )
    dataset: tuple[str, ...] | None = flag(
        flags.several("PATH"), "HDF5 dataset to read. Repeat it for datasets with matching rows."
    )
    glob: tuple[str, ...] | None = flag(
        flags.several("PATTERN"), "Read only the files of a folder that match, such as '*.fast5'."
    )
    tile: tuple[int, ...] | None = flag(
        _axis_lengths("Z,Y,X", 1),
        "Cut an image or volume into tiles of this size, not counting the halo.",
    )
    halo: tuple[int, ...] | None = flag(
        _axis_lengths("Z,Y,X", 0), "Number of neighbouring voxels to add on each side of a tile."
    )
    align: tuple[int, ...] | None = flag(
        _axis_lengths("N", 1),
        "Begin and end tiles at multiples of N, the network's pooling factor.",
    )
    axes: str | None = flag(
        Value("TCZYX", _parse_axes),
        "Axes of the volume in their stored order, if the file does not name them.",
    )
    series: int | None = flag(
        flags.number(0), "Image to read from a TIFF that holds several, counted from 0."
    )
    channels: tuple[int, ...] | None = flag(
        Value("LIST", _parse_channels, on_repeat=flags.OnRepeat.ADDS_UP),
        "Channels to read, counted from 0, such as 0,2.",
    )
    normalize: str | None = flag(
        Value("HOW", _parse_normalisation, choices=("zscore", "percentile:")),
        "Normalise tiles by the statistics of the whole volume: percentile:LOW,HIGH or zscore.",
    )
    pad: str | None = flag(
        flags.choice("HOW", "edge", "reflect", "zero"),
        "How to pad tiles at the volume's borders: edge (default), reflect or zero.",
    )
    #: For each input, the path within the file (see `NamedInput.inner`). None if no input has one.
    inner: tuple[str | None, ...] | None = None

    #: The value of --limit, which only `run` offers.
    limit: int | None = None

    #: Whether the only input is a sample sheet.
    from_sheet: bool = False
    #: For a sample from a sheet: its row.
    row: Row | None = None
    #: For such a sample: the size and modification time of each file that another cell names.
    row_files: Mapping[str, Sequence[int]] | None = None

    # The remaining fields are not saved in the plan, so they never make two splits differ.
    #: Paths to leave out when a folder is scanned.
    exclude: tuple[str, ...] = ()
    #: If set, only about this many bytes of a compressed text are copied and planned.
    head_bytes: int | None = None
    #: Replaces the default number of shards.
    default_shards: int | None = None
    #: The fewest shards to aim for, if the user has not chosen their number or size.
    min_shards: int = 1
    #: The requirements of a model that knows how its input must be tiled.
    needs: TileRequirements | None = None

    def __post_init__(self) -> None:
        if len(self.to_json().keys() & SHARD_SIZE_OPTIONS) > 1:
            raise UsageError("Give only one of --shards, --shard-size and --shard-records.")

    @property
    def is_tiled(self) -> bool:
        """Whether the input is cut into tiles, because of --tile or the model's requirements."""
        return bool(self.tile or self.needs)

    def to_json(self) -> dict[str, object]:
        """Return the options that are set, in the form in which a plan saves them.

        --allow-empty is left out, because it does not change how an input is split.
        """
        values = {
            option.name: value
            for option, value in flags.changed(self)
            if option.name != "allow_empty"
        }
        for name in ("inner", "limit", *SHEET_OPTIONS):
            if value := getattr(self, name):
                values[name] = value
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
        }

    def with_defaults_from(self, planned: JsonObject) -> "SplitOptions":
        """Return these options, with each unset option taken from a plan's saved options."""
        overridden = set(self.to_json())
        if overridden & SHARD_SIZE_OPTIONS:
            overridden |= SHARD_SIZE_OPTIONS
        inherited: JsonObject = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in planned.items()
            if name not in overridden
        }
        return replace(self, **inherited)

    def check_tile_flags(self) -> None:
        """Reject flags that apply only to tiles, if the input is not tiled."""
        tile_flags = sorted(self.to_json().keys() & TILE_OPTIONS)
        if tile_flags and not self.is_tiled:
            raise UsageError(f"--{tile_flags[0]} applies to tiles, so it needs --tile.")

    def allow_only(self, input_kind: str, *allowed: str) -> None:
        """Raise UsageError for an option that does not apply to `input_kind`.

        The options in `allowed` apply, and so do the options that set the size of the shards.
        """
        if rejected := self.to_json().keys() - {*SHARD_SIZE_OPTIONS, *SHEET_OPTIONS, *allowed}:
            raise UsageError(f"{flags.flag_name(rejected.pop())} does not apply to {input_kind}.")

    def empty_shard(self, input_number: int, position: int, problem: str) -> Shard:
        """Return the only shard of a dataset that has no records.

        Without --allow-empty, raise an InputError that begins with `problem` instead.
        """
        if not self.allow_empty:
            raise InputError(f"{problem} To get an empty output, use --allow-empty.")
        return Shard(input_number, position, position, 1)

    def shard_count(self, total_bytes: int) -> int:
        """Return the number of shards to aim for, for a dataset of `total_bytes`."""
        if self.shards:
            count = self.shards
        elif self.shard_size:
            count = math.ceil(total_bytes / self.shard_size)
        else:
            by_size = total_bytes // _DEFAULT_SHARD_BYTES
            default = max(_MIN_DEFAULT_SHARDS, min(_MAX_DEFAULT_SHARDS, by_size))
            count = max(self.default_shards or default, total_bytes // _MAX_DEFAULT_SHARD_BYTES)
            count = max(count, min(self.min_shards, MAX_SHARDS))
        check_shard_limit(count)
        return max(1, count)

    def record_bounds(self, record_count: int) -> list[int] | None:
        """Return the first record of each shard under --shard-records, then `record_count`.

        Return None if --shard-records was not given.
        """
        if not self.shard_records:
            return None
        check_shard_limit((record_count + self.shard_records - 1) // self.shard_records)
        return [*range(0, record_count, self.shard_records), record_count]


def report_empty(names: Sequence[object]) -> None:
    """Tell the user which inputs of a dataset are skipped because they have no records."""
    if names:
        listed = console.excerpt(", ".join(map(str, names)), 400)
        console.notice(f"Skipped {console.count(len(names), 'empty input')}: {listed}.")


def check_shard_limit(shard_count: int) -> None:
    """Raise UsageError if there would be more than `MAX_SHARDS` shards."""
    if shard_count > MAX_SHARDS:
        raise UsageError(
            f"That makes {shard_count:,} shards, and the limit is {MAX_SHARDS:,}. "
            "Lower --shards, or raise --shard-size or --shard-records."
        )


def apportion(total: int, weights: list[int]) -> list[int]:
    """Share `total` shards among the inputs by weight, giving each input at least one."""
    spare = max(0, total - len(weights))
    total_weight = sum(weights) or 1
    counts = []
    weight_so_far = 0
    for weight in weights:
        # Rounding the running totals, and not each share, keeps the sum exact.
        spare_before = spare * weight_so_far // total_weight
        weight_so_far += weight
        spare_after = spare * weight_so_far // total_weight
        counts.append(1 + spare_after - spare_before)
    return counts
