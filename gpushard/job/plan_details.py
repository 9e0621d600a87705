"""The part of a plan that depends on the kind of input. The plan saves it under `details`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import ClassVar, NamedTuple, Self

from gpushard.base.json_types import JsonObject
from gpushard.formats.text_layout import Layout
from gpushard.formats.volumes.geometry import Grid
from gpushard.job.json_fields import JsonFields


class Shard(NamedTuple):
    """The half-open range from `start` to `stop` of one input, in the plan's unit."""

    input: int  # An index into the plan's inputs.
    start: int
    stop: int
    weight: int  # The amount of work in the shard, for progress and time-outs.

    @property
    def is_empty(self) -> bool:
        """Whether this is the only shard of an empty input, which --allow-empty permits."""
        return self.start == self.stop


@dataclass(frozen=True)
class PlanDetails(JsonFields):
    """The base class of the details of every input kind."""

    #: The name of the input kind. It is saved in the plan, and selects a row of
    #: splitter/input_table.py.
    kind: ClassVar[str]


@dataclass(frozen=True)
class TextDetails(PlanDetails):
    """The details of a plan for text files."""

    kind = "text"

    layouts: Sequence[Layout]  # The layout of each input.
    #: For each compressed or piped input, keyed by input number: the name of the input's copy in
    #: prepared/, and the size of the text.
    packs: Mapping[str, tuple[str, int]]

    def to_json(self) -> JsonObject:
        return super().to_json() | {"layouts": [layout.to_json() for layout in self.layouts]}

    @classmethod
    def from_json(cls, saved: JsonObject) -> Self:
        return cls([Layout(**layout) for layout in saved["layouts"]], saved.get("packs", {}))


@dataclass(frozen=True)
class ArrayDetails(PlanDetails):
    """The details of a plan for files of arrays, which are split by rows."""

    kind = "arrays"

    #: For each array of each input: the name that a worker sees, and the path within the file.
    members: Sequence[Sequence[tuple[str, str]]]
    #: Whether a worker receives the arrays as a dict.
    grouped: bool
    #: How many of the plan's inputs the user named. The remaining inputs are linked files.
    named: int


@dataclass(frozen=True)
class FolderDetails(PlanDetails):
    """The details of a plan in which each record is a file."""

    kind = "files"

    #: The name of the list of files, within prepared/.
    list: str
    #: For each shard: the start and stop of its bytes in the list, and the checksum of those bytes.
    spans: Sequence[tuple[int, int, str]]
    #: Whether all files have different base names.
    unique: bool
    #: Whether any index file was kept in the same shard as its data file.
    indexes: bool = False


@dataclass(frozen=True)
class ObjectDetails(FolderDetails):
    """The details of a plan in which each record is a remote file."""

    kind = "objects"


@dataclass(frozen=True)
class TarDetails(PlanDetails):
    """The details of a plan for WebDataset tars."""

    kind = "webdataset"

    #: How many of the plan's inputs the user named. The others were found in the named folders.
    named: int
    #: For each compressed tar, keyed by input number: the name of its plain copy in prepared/.
    copies: Mapping[str, str]
    #: For each tar that was cut without reading all of its headers, keyed by input number: an
    #: extension that its samples are expected to share. See `TarSource._samples`.
    expected_extensions: Mapping[str, str] | None = None


@dataclass(frozen=True)
class TableDetails(PlanDetails):
    """The details of a plan for table files, such as Parquet."""

    kind = "table"

    format: str
    #: How many of the plan's inputs the user named. The remaining inputs are the files that were
    #: found in the named folders.
    named: int
    #: For each file, keyed by input number: the columns that come from folder names such as
    #: year=2024/.
    partitions: Mapping[str, Mapping[str, str | int | None]]
    #: The common Arrow schema in base64, if the files differ in their column types.
    schema: str = ""
    #: The folder in prepared/ with the `TableIndex` of each remote file, if the format has one.
    indexes: str = ""


@dataclass(frozen=True)
class PackedDetails(PlanDetails):
    """The details of a plan for files of binary records, such as BAM."""

    kind = "packed"

    format: str
    #: Where each shard begins and ends, as positions that the format defines.
    places: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class TileDetails(PlanDetails):
    """The details of a plan for volumes, which are cut into tiles."""

    kind = "tiles"

    grid: Grid
    #: For each input, the path within the file, such as the `/raw` of `file.h5:/raw`.
    inner: Sequence[str | None]
    #: The format of each input.
    formats: Sequence[str]
    #: The axes of each input in stored order, such as "ZYX". Empty if no input names its axes.
    axes: Sequence[str] = ()
    #: The order in which a worker sees named axes.
    view: str = ""
    #: The halo and the alignment that the model asked for.
    needs: Sequence[int] | None = None
    #: With --normalize, the `Levels` of each input.
    levels: Sequence[JsonObject] = ()
    #: In a trial, the position of the grid within the whole volume.
    origin: Sequence[int] = ()
    #: The series that --series chose.
    series: int | None = None
    #: The channels that --channels chose.
    channels: Sequence[int] = ()

    @property
    def named(self) -> int:
        """How many inputs the user named. The other inputs hold planes of the named volumes."""
        return len(self.inner)

    @property
    def time_axes(self) -> int:
        """The number of time axes that a worker sees."""
        return self.view.count("T")

    def axes_of(self, number: int) -> str:
        """Return the stored axes of an input, or an empty string if the axes have no names."""
        return self.axes[number] if self.axes else ""

    def to_json(self) -> JsonObject:
        return super().to_json() | {"grid": asdict(self.grid)}

    @classmethod
    def from_json(cls, saved: JsonObject) -> Self:
        return super().from_json(saved | {"grid": Grid(**saved["grid"])})


@dataclass(frozen=True)
class Half:
    """What is needed to rebuild the plan for one of two paired inputs."""

    details: PlanDetails
    shards: tuple[Shard, ...]
    inputs: int  # How many of the plan's inputs belong to this half, including linked files.


@dataclass(frozen=True)
class PairDetails(PlanDetails):
    """The details of a plan for two inputs whose records are read in step."""

    kind = "pairs"
    named: ClassVar[int] = 2

    halves: Sequence[Half]

    @property
    def layouts(self) -> Sequence[Layout]:
        """The layouts of the first half. Empty if that half is not text."""
        first = self.halves[0].details
        return first.layouts if isinstance(first, TextDetails) else ()

    def to_json(self) -> JsonObject:
        return {
            "named": self.named,
            "kind": self.halves[0].details.kind,
            "halves": [vars(half) | {"details": half.details.to_json()} for half in self.halves],
            "layouts": [layout.to_json() for layout in self.layouts],
        }

    @classmethod
    def from_json(cls, saved: JsonObject) -> Self:
        halves = []
        for half in saved["halves"]:
            details = BY_KIND[saved["kind"]].from_json(half["details"])
            shards = tuple(map(Shard._make, half["shards"]))
            halves.append(Half(details, shards, half["inputs"]))
        return cls(halves)


@dataclass(frozen=True)
class SampleDetails(PlanDetails):
    """The details of a plan for --each, which repeats the shards of every sample's own plan."""

    kind = "samples"

    #: How many of the plan's inputs the user named. The remaining inputs are the samples that were
    #: found within the named inputs.
    named: int
    #: The name and plan version of each sample.
    samples: Sequence[tuple[str, int]]
    #: For each input, the unit in which that sample's shards are measured.
    units: Sequence[str]
    #: The name of each sample that could not be split, and the reason.
    refused: Sequence[tuple[str, str]]
    #: Whether the samples are cut into tiles.
    tiled: bool = False
    #: Whether the samples were split with --allow-empty.
    allow_empty: bool = False


#: The class of the details for each input kind.
BY_KIND: dict[str, type[PlanDetails]] = {
    details.kind: details
    for details in (
        TextDetails,
        ArrayDetails,
        FolderDetails,
        ObjectDetails,
        TarDetails,
        TableDetails,
        PackedDetails,
        TileDetails,
        PairDetails,
        SampleDetails,
    )
}
