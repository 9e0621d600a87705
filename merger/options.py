"""How the user asked for the results to be merged."""

from dataclasses import dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, flag


@dataclass(frozen=True)
class MergeOptions(Options):
    heading = "Merging"
    force: bool = flag(
        SWITCH, "Replace an output that this job did not write.", changes_results=False
    )
    clean: bool = flag(
        SWITCH, "Remove the shard results once they are merged.", changes_results=False
    )
    partial: bool = flag(
        SWITCH, "Merge what is done, report the gaps, and exit 1.", changes_results=False
    )
    first_header: bool = flag(SWITCH, "Where the results' headers differ, go by the first.")
    keep_first_lines: bool = flag(
        SWITCH, "Where it is in doubt, take no result's first line for a header."
    )
    join: tuple[str, ...] = flag(
        flags.several("PATTERN"), "Join the files of this name in each {output_dir}.", default=()
    )
    blend: bool = flag(
        SWITCH, "Average the tiles' overlaps with weights, instead of cropping them."
    )
    labels: bool = flag(SWITCH, "Join the tiles' labels into one segmentation.")
    preview: str | None = flag(
        flags.absolute("FILE.png"),
        "Draw a volume's middle slices, with the tile grid.",
        changes_results=False,
    )
    ffn: str | None = flag(
        flags.one_path("DIR"),
        "Join the subvolumes that FFN wrote here. It needs no job.",
        changes_results=False,
    )

    def __post_init__(self) -> None:
        if self.blend and self.labels:
            raise UsageError("--blend averages images and --labels joins segmentations. Give one.")
        if self.first_header and self.keep_first_lines:
            raise UsageError("--first-header and --keep-first-lines are opposites. Give one.")
        if self.preview and not self.preview.lower().endswith(".png"):
            raise UsageError(f"--preview takes a name that ends in .png, not {self.preview}.")

    @property
    def method(self) -> list[str]:
        """The names of the given flags that make another output from the same results."""
        return [one.name for one, _ in flags.changed(self) if one.changes_results] + [*self.join]
