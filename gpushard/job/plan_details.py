"""What the planner of each input kind found out, as the plan holds it under `details`."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, NamedTuple, Self

from gpushard.formats.text_layout import Layout
from gpushard.formats.volumes.geometry import Grid
from gpushard.job.json_fields import Json, JsonFields


class Shard(NamedTuple):
    """The half-open range `start` to `stop` of one input, in the plan's unit."""

    input: int
    start: int
    stop: int
    weight: int  # its share of the work, for progress and time-outs

    @property
    def is_empty(self) -> bool:
        """Whether it is the one shard of an input that --allow-empty has let through."""
        return self.start == self.stop


@dataclass(frozen=True)
class PlanDetails(JsonFields):
    """The base of the details of every input kind."""

    kind: ClassVar[str]  # saved in the plan, and a row of splitter/input_table.py


@dataclass(frozen=True)
class TextDetails(PlanDetails):
    kind = "text"

    layouts: Sequence[Layout]  # one for each input
    #: For each compressed or piped input, by its number: the name of its copy, and the text's size.
    packs: Mapping[str, tuple[str, int]]

    def to_json(self) -> Json:
        return super().to_json() | {"layouts": [layout.to_json() for layout in self.layouts]}

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        return cls([Layout(**layout) for layout in saved["layouts"]], saved.get("packs", {}))


@dataclass(frozen=True)
class ArrayDetails(PlanDetails):
    kind = "arrays"

    #: For each input, each array's name for a worker and its path within the file.
    members: Sequence[Sequence[tuple[str, str]]]
    grouped: bool  # whether a worker gets the arrays as a dict
    named: int  # how many of the plan's inputs the user named; the rest are linked files


@dataclass(frozen=True)
class FolderDetails(PlanDetails):
    kind = "files"

    list: str  # the name of the list of files, within prepared/
    spans: Sequence[tuple[int, int, str]]  # each shard's bytes of that list, and their checksum
    unique: bool  # whether no base name occurs twice
    indexes: bool = False  # whether any index file was kept in one shard with its data file


@dataclass(frozen=True)
class TableDetails(PlanDetails):
    kind = "table"

    format: str
    named: int  # how many of the plan's inputs the user named; the rest are files within those
    #: For each file, by its number: the columns that its folders give it, as year=2024/ does.
    partitions: Mapping[str, Mapping[str, str | int | None]]
    schema: str = ""  # if the files differ in their types: the common Arrow schema, in base64


@dataclass(frozen=True)
class PackedDetails(PlanDetails):
    kind = "packed"

    format: str
    places: Sequence[tuple[int, int]]  # where each shard begins and ends, in the format's terms


@dataclass(frozen=True)
class TileDetails(PlanDetails):
    kind = "tiles"

    grid: Grid
    inner: Sequence[str | None]  # for each input, the /path of file.h5:/path
    formats: Sequence[str]
    axes: Sequence[str] = ()  # each input's axes as they are stored, if any input names them
    view: str = ""  # the order in which a worker sees named axes
    needs: Sequence[int] | None = None  # the halo and alignment that the model asked for
    levels: Sequence[Mapping[str, Any]] = ()  # for --normalize, each input's `Levels`
    origin: Sequence[int] = ()  # in a trial, where the grid lies within the volume
    series: int | None = None  # as chosen by --series
    channels: Sequence[int] = ()  # as chosen by --channels

    @property
    def named(self) -> int:
        """The number of inputs that the user named. The rest hold some of their planes."""
        return len(self.inner)

    @property
    def time_axes(self) -> int:
        return self.view.count("T")

    def axes_of(self, number: int) -> str:
        """Return the stored axes of an input, or an empty string if they have no names."""
        return self.axes[number] if self.axes else ""

    def to_json(self) -> Json:
        return super().to_json() | {"grid": asdict(self.grid)}

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        return super().from_json(saved | {"grid": Grid(**saved["grid"])})


@dataclass(frozen=True)
class Half:
    """What is needed to restore the plan of one input of a pair."""

    details: PlanDetails
    shards: tuple[Shard, ...]
    inputs: int  # how many of the pair's inputs are its own, linked files included


@dataclass(frozen=True)
class PairDetails(PlanDetails):
    kind = "pairs"
    named: ClassVar[int] = 2

    halves: Sequence[Half]

    @property
    def layouts(self) -> Sequence[Layout]:
        """The layouts of the first half, if it is text."""
        first = self.halves[0].details
        return first.layouts if isinstance(first, TextDetails) else ()

    def to_json(self) -> Json:
        return {
            "named": self.named,
            "kind": self.halves[0].details.kind,
            "halves": [vars(half) | {"details": half.details.to_json()} for half in self.halves],
            "layouts": [layout.to_json() for layout in self.layouts],
        }

    @classmethod
    def from_json(cls, saved: Json) -> Self:
        halves = []
        for half in saved["halves"]:
            details = BY_KIND[saved["kind"]].from_json(half["details"])
            halves.append(Half(details, tuple(map(Shard._make, half["shards"])), half["inputs"]))
        return cls(halves)


@dataclass(frozen=True)
class SampleDetails(PlanDetails):
    """The details of a plan for --each. Its shards are those of the samples' own plans."""

    kind = "samples"

    named: int  # how many of the plan's inputs the user named; the rest are samples within those
    samples: Sequence[tuple[str, int]]  # each sample's name and edition
    units: Sequence[str]  # for each input, the unit of its sample's shards
    refused: Sequence[tuple[str, str]]  # the samples that could not be split, and why
    tiled: bool = False
    allow_empty: bool = False


BY_KIND: dict[str, type[PlanDetails]] = {
    details.kind: details
    for details in (
        TextDetails,
        ArrayDetails,
        FolderDetails,
        TableDetails,
        PackedDetails,
        TileDetails,
        PairDetails,
        SampleDetails,
    )
}
