"""How the user asked for the input to be cut."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gpushard.base import InputError, UsageError, console, flags
from gpushard.base.flags import Options, Value
from gpushard.formats import format_table
from gpushard.formats.volumes.geometry import TileRequirements
from gpushard.job import Shard

MAX_SHARDS = 1_000_000
#: The options that say how large the shards are.
SIZES = frozenset(("shards", "shard_size", "shard_records"))
FOR_TILES = frozenset(("halo", "align", "axes", "normalize", "pad", "series", "channels"))
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_FORMATS = [format.name for format in format_table.FORMATS if format.framing or format.table]

# `submit` splits on the login node, so its tasks need none of these.
flag = partial(flags.flag, submit="applied")


def parse_size(text: str | int) -> int:
    """Bytes in a size such as 512MB (powers of 1000) or 2GiB (powers of 1024)."""
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", str(text).lower())
    size = 0
    if found:
        size = int(float(found[1]) * (1024 if found[3] else 1000) ** _UNITS[found[2] or ""])
    if size < 1:
        raise UsageError(f"--shard-size takes a size such as 512MB or 2GiB, not {text!r}.")
    return size


def _lengths(metavar: str, least: int) -> Value:
    def read(flag: str, given: object) -> tuple[int, ...]:
        text = flags.LIST.read(flag, given)
        words = re.split(r"\s*[,x]\s*", text.strip())
        if not all(re.fullmatch(r"[0-9]{1,9}", word) and int(word) >= least for word in words):
            raise UsageError(
                f"{flag} takes one whole number from {least}, or one for each axis as in "
                f"64,256,256; not {text!r}."
            )
        return tuple(map(int, words))

    return Value(metavar, read)


def _channels(flag: str, given: object) -> tuple[int, ...]:
    text = flags.LIST.read(flag, given)
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*(?:,\s*[0-9]{1,9}\s*)*", text):
        raise UsageError(f"{flag} takes numbers from 0 with commas, as in 0,2; not {text!r}.")
    return tuple(map(int, text.split(",")))


def _axes(flag: str, given: object) -> str:
    axes = str(given).upper()
    if not set("YX") <= set(axes) <= set("TCZYX") or len(set(axes)) < len(axes):
        raise UsageError(f"{flag} takes Y, X and any of T, C and Z, as in TZCYX; not {given!r}.")
    return axes


def _normalisation(flag: str, given: object) -> str:
    found = re.fullmatch(r"percentile:(\d+\.?\d*), ?(\d+\.?\d*)", str(given))
    if found and float(found[1]) < float(found[2]) <= 100:
        return f"percentile:{float(found[1])},{float(found[2])}"
    if given != "zscore":
        raise UsageError(
            f"{flag} takes zscore, or two percentiles as in percentile:1,99.8; not {given!r}."
        )
    return "zscore"


@dataclass(frozen=True)
class SplitOptions(Options):
    heading = "Splitting"
    shards: int | None = flag(
        flags.number(1), "How many shards; by default from 16 to a few hundred."
    )
    shard_size: int | None = flag(
        Value("SIZE", lambda _, given: parse_size(given)), "Or their size, such as 512MB or 2GiB."
    )
    shard_records: int | None = flag(flags.number(1), "Or the number of records in each.")
    each: bool = flag(
        flags.SWITCH, "Take every input, or every file of a folder, for a dataset of its own."
    )
    paired: bool = flag(flags.SWITCH, "Cut two inputs at the same records, as for R1 and R2.")
    group_by: str | None = flag(
        Value("COLUMN"), "Keep consecutive rows with one value here together."
    )
    header: bool | None = flag(flags.YES_OR_NO, "Whether the first row is a header.")
    format: str | None = flag(flags.choice("FORMAT", *_FORMATS), f"One of {', '.join(_FORMATS)}.")
    keep_blank_lines: bool = flag(flags.SWITCH, "Take blank lines for records.")
    allow_empty: bool = flag(flags.SWITCH, "Give an empty input or sample an empty output.")
    as_stored: bool = flag(flags.SWITCH, "Read another program's HDF5 just as it is stored.")
    dataset: tuple[str, ...] | None = flag(
        flags.several("PATH"), "An HDF5 dataset. Repeat for aligned ones."
    )
    glob: tuple[str, ...] | None = flag(
        flags.several("PATTERN"), "A folder's files to take, such as '*.fast5'."
    )
    tile: tuple[int, ...] | None = flag(
        _lengths("Z,Y,X", 1), "Cut an image or volume into tiles of this size, plus the halo."
    )
    halo: tuple[int, ...] | None = flag(
        _lengths("Z,Y,X", 0), "Voxels of its neighbours that a tile gets on each side."
    )
    align: tuple[int, ...] | None = flag(
        _lengths("N", 1), "Begin and end tiles at multiples of a network's pooling factor."
    )
    axes: str | None = flag(
        Value("TCZYX", _axes), "The volume's axes in its own order, unless the file says them."
    )
    series: int | None = flag(flags.number(0), "Which of a TIFF's images to take, counted from 0.")
    channels: tuple[int, ...] | None = flag(
        Value("LIST", _channels, on_repeat=flags.OnRepeat.ADDS_UP),
        "The channels to take, such as 0,2, counted from 0.",
    )
    normalize: str | None = flag(
        Value("HOW", _normalisation),
        "percentile:LOW,HIGH or zscore, by the statistics of the whole volume.",
    )
    pad: str | None = flag(
        flags.choice("HOW", "edge", "reflect", "zero"),
        "What fills tiles up at the borders: edge (default), reflect or zero.",
    )
    inner: tuple[str | None, ...] | None = None  # for each input, the /path of file.h5:/path
    # The rest do not make a split different.
    exclude: tuple[str, ...] = ()  # from a folder's scan
    usual_shards: int | None = None  # in place of the default
    needs: TileRequirements | None = None  # of a model that knows how it must be tiled

    def __post_init__(self) -> None:
        if len(self.given().keys() & SIZES) > 1:
            raise UsageError("Give only one of --shards, --shard-size and --shard-records.")

    @property
    def is_tiled(self) -> bool:
        return bool(self.tile or self.needs)

    def given(self) -> dict[str, object]:
        """The options that are set, as a plan holds them. --allow-empty changes no split."""
        found = {one.name: value for one, value in flags.changed(self) if one.name != "allow_empty"}
        found |= {"inner": self.inner} if self.inner else {}
        return {name: list(v) if isinstance(v, tuple) else v for name, v in found.items()}

    def over(self, planned: Mapping[str, Any]) -> "SplitOptions":
        """These options, and those of a plan where these say nothing."""
        given = self.given()
        kept: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in planned.items()
            if name not in given and not (name in SIZES and given.keys() & SIZES)
        }
        return replace(self, **kept)

    def check_tile_flags(self) -> None:
        stray = sorted(self.given().keys() & FOR_TILES)
        if stray and not self.is_tiled:
            raise UsageError(f"--{stray[0]} applies to tiles, so it needs --tile.")

    def allow_only(self, what: str, *names: str) -> None:
        for name in self.given().keys() - {*SIZES, *names}:
            raise UsageError(f"{flags.flag_name(name)} does not apply to {what}.")

    def empty_shard(self, number: int, place: int, problem: str) -> Shard:
        """Return the one shard of a dataset without records, or refuse the dataset."""
        if not self.allow_empty:
            raise InputError(f"{problem} To get an empty output, say --allow-empty.")
        return Shard(number, place, place, 1)

    def shard_count(self, total_bytes: int) -> int:
        """By default 16, then one for each 64 MB up to 400, then one for each 4 GB."""
        if self.shards:
            wanted = self.shards
        elif self.shard_size:
            wanted = math.ceil(total_bytes / self.shard_size)
        else:
            usual = self.usual_shards or max(16, min(400, total_bytes // 64_000_000))
            wanted = max(usual, total_bytes // 4_000_000_000)
        return max(1, within_limit(wanted))

    def record_bounds(self, records: int) -> list[int] | None:
        """Where --shard-records has the shards of an input begin, and then its end."""
        if not self.shard_records:
            return None
        within_limit(-(-records // self.shard_records))
        return [*range(0, records, self.shard_records), records]


def report_empty(names: Sequence[object]) -> None:
    """Name the inputs that have no records, where others have."""
    if names:
        listed = console.excerpt(", ".join(map(str, names)), 400)
        console.info(f"Passed over {console.count(len(names), 'empty input')}: {listed}.")


def within_limit(shards: int) -> int:
    if shards > MAX_SHARDS:
        raise UsageError(
            f"That makes {shards:,} shards, and the limit is {MAX_SHARDS:,}. "
            "Lower --shards, or raise --shard-size or --shard-records."
        )
    return shards


def apportion(total: int, weights: list[int]) -> list[int]:
    """Share `total` shards among inputs by weight, giving each at least one."""
    spare, whole = max(0, total - len(weights)), sum(weights) or 1
    counts, passed = [], 0
    for weight in weights:
        counts.append(1 + spare * (passed + weight) // whole - spare * passed // whole)
        passed += weight
    return counts
