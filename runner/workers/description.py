"""The facts that a run needs about a worker of any kind, before the worker starts."""

from dataclasses import dataclass, field

from gpushard.job.result_details import TableForm


@dataclass(frozen=True)
class Description:
    """The facts about a worker that follow from its options alone."""

    #: Entries that this kind of worker adds to the worker's identity.
    arguments: dict[str, str] = field(default_factory=dict)
    #: The names of the dependencies that are found through a search path: programs and modules.
    looked_up: tuple[str, ...] = ()
    #: Whether the results are files, so that the output must be a folder.
    writes_folders: bool = False
    #: Whether the user said how many header lines a result has.
    header_declared: bool = False
    #: Whether the worker needs a copy of each shard in the scratch folder.
    needs_scratch: bool = False
    #: The value of --shards-per-start: a number, "auto", or None if the flag was not given.
    shards_per_start: int | str | None = None
    #: Whether the command can take several shards at once. Placeholders such as {shard} forbid it.
    may_span: bool = False
    #: Whether the command is started once for each record.
    runs_per_record: bool = False
    #: Whether the command gets only a tile's coordinates, and reads the volume itself.
    reads_volume: bool = False
    #: What the user must add for the worker to get both files of a paired input, as a phrase for
    #: an error message. None if the worker gets both already.
    missing_for_pairs: str | None = None
    #: Whether the worker is Python code without a preparer, and so may do a preparer's work itself.
    could_prepare: bool = False
    #: The form of the results that are stored as text, if it is known.
    text_form: TableForm | None = None
    #: A sentence that explains why the job may have no results at all, or "".
    advice_if_empty: str = ""
