"""What the run needs to know of a worker, whatever its kind."""

from dataclasses import dataclass, field

from gpushard.job.result_details import TableForm


@dataclass(frozen=True)
class Description:
    """What can be told of a worker from its options alone."""

    arguments: dict[str, str] = field(default_factory=dict)  # for its identity
    looked_up: str | None = None  # the one of its files that is found through a search path
    writes_folders: bool = False  # whether each result is a folder of files
    header_declared: bool = False  # whether the user said how many header lines a result has
    needs_scratch: bool = False  # whether it asks for a copy of each shard
    shards_per_start: int | str | None = None  # as the user gave it
    may_span: bool = False  # whether nothing in its words ties it to single shards
    runs_per_record: bool = False  # whether it is started for each record
    reads_volume: bool = False  # whether it is told where a tile lies, and is not given it
    missing_for_pairs: str | None = None  # what it lacks, if it would not get both halves of a pair
    text_form: TableForm | None = None  # what a result that is stored as text holds, if we know
