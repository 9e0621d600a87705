"""The flags that say how to merge the results."""

from dataclasses import dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, flag


@dataclass(frozen=True)
class MergeOptions(Options):
    """The options of a merge. Here, `changes_results` means that a flag changes the output."""

    heading = "Merging"
    force: bool = flag(
        SWITCH, "Replace an output that this job did not write.", changes_results=False
    )
    clean: bool = flag(
        SWITCH, "Remove the shard results once they are merged.", changes_results=False
    )
    partial: bool = flag(
        SWITCH,
        "Merge the finished shards, report the missing ones, and exit with status 1.",
        changes_results=False,
    )
    first_header: bool = flag(
        SWITCH, "Use the first result's header if the headers differ or are ambiguous."
    )
    keep_first_lines: bool = flag(SWITCH, "Treat an ambiguous first line of a result as data.")
    join: tuple[str, ...] = flag(
        flags.several("PATTERN"),
        "Join the files that match PATTERN in every {output_dir} into one file for each name.",
        default=(),
    )
    part_size: int | None = flag(
        flags.SIZE,
        "Size of each Parquet file, if columns are merged into -o FOLDER/. The default is 512MB.",
    )
    blend: bool = flag(
        SWITCH, "Take a weighted average where tiles overlap, instead of cropping the tiles."
    )
    labels: bool = flag(SWITCH, "Join the tiles' labels into one segmentation.")
    preview: str | None = flag(
        flags.absolute("FILE.png"),
        "Save a picture of the merged volume's middle slices, with the tiles outlined.",
        changes_results=False,
    )
    ffn: str | None = flag(
        flags.one_path("DIR"),
        "Join the subvolumes that FFN wrote into DIR. No job is needed.",
        changes_results=False,
    )

    def __post_init__(self) -> None:
        if self.blend and self.labels:
            raise UsageError(
                "--blend averages images and --labels joins segmentations. Give one of them, not "
                "both."
            )
        if self.first_header and self.keep_first_lines:
            raise UsageError(
                "--first-header and --keep-first-lines are opposites. Give one of them, not both."
            )
        if self.preview and not self.preview.lower().endswith(".png"):
            raise UsageError(
                f"--preview must be a file name that ends in .png, not {self.preview}."
            )

    @property
    def output_settings(self) -> list[str]:
        """The names of the given flags that change the output, followed by their values."""
        names = [option.name for option, _ in flags.changed(self) if option.changes_results]
        sizes = [str(self.part_size)] if self.part_size else []
        return [*names, *self.join, *sizes]
