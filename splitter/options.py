"""How the user asked for the input to be cut."""

import math
import re
from dataclasses import dataclass
from functools import partial

from gpushard.base import UsageError, flags
from gpushard.base.flags import Options, Value
from gpushard.formats import kinds as formats

MAX_SHARDS = 1_000_000
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_FORMATS = [format.name for format in formats.FORMATS if format.framing or format.table]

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


@dataclass(frozen=True)
class SplitOptions(Options):
    heading = "Splitting"
    shards: int | None = flag(
        flags.number(1), "How many shards; by default from 16 to a few hundred."
    )
    shard_size: int | None = flag(
        Value("SIZE", lambda _, given: parse_size(given)), "Or their size, such as 512MB or 2GiB."
    )
    group_by: str | None = flag(
        Value("COLUMN"), "Keep consecutive rows with one value here together."
    )
    header: bool | None = flag(flags.YES_OR_NO, "Whether the first row is a header.")
    format: str | None = flag(flags.choice("FORMAT", *_FORMATS), f"One of {', '.join(_FORMATS)}.")
    keep_blank_lines: bool = flag(flags.SWITCH, "Take blank lines for records.")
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
    inner: tuple[str | None, ...] | None = None  # for each input, the /path of file.h5:/path
    exclude: tuple[str, ...] = ()  # from a folder's scan; it does not make a split different

    def __post_init__(self) -> None:
        if self.shards and self.shard_size:
            raise UsageError("Give --shards or --shard-size, not both.")
        if (self.halo or self.align) and not self.tile:
            raise UsageError("--halo and --align apply to tiles, so they need --tile.")

    def given(self) -> dict[str, object]:
        """The options that are set, as a plan holds them."""
        defaults = vars(SplitOptions())
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
            if value != defaults[name] and name != "exclude"
        }

    def allow_only(self, what: str, *names: str) -> None:
        for name in self.given().keys() - {"shards", "shard_size", *names}:
            raise UsageError(f"{flags.spelling(name)} does not apply to {what}.")

    def shard_count(self, total_bytes: int) -> int:
        """By default 16, then one for each 64 MB up to 400, then one for each 4 GB."""
        if self.shards:
            wanted = self.shards
        elif self.shard_size:
            wanted = math.ceil(total_bytes / self.shard_size)
        else:
            wanted = max(16, min(400, total_bytes // 64_000_000), total_bytes // 4_000_000_000)
        if wanted > MAX_SHARDS:
            raise UsageError(
                f"That makes {wanted:,} shards, and the limit is {MAX_SHARDS:,}. "
                "Lower --shards or raise --shard-size."
            )
        return max(1, wanted)


def apportion(total: int, weights: list[int]) -> list[int]:
    """Share `total` shards among inputs by weight, giving each at least one."""
    spare, whole = max(0, total - len(weights)), sum(weights) or 1
    counts, passed = [], 0
    for weight in weights:
        counts.append(1 + spare * (passed + weight) // whole - spare * passed // whole)
        passed += weight
    return counts
