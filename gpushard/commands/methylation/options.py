"""The flags of `extract`, `frequency` and `evaluate` that no other command has."""

from dataclasses import MISSING, dataclass

from gpushard.base import UsageError, flags
from gpushard.base.flags import SWITCH, Options, Value, flag
from gpushard.commands.methylation import site_formats


@dataclass(frozen=True)
class ExtractPathOptions(Options):
    """The paths of `extract`, which differ from those of `run` only in their defaults."""

    heading = "Job"
    input: tuple[str, ...] = flag(
        flags.several_paths("PATH"),
        "A folder of re-squiggled fast5 files, or one such file. Repeat for more.",
        default=MISSING,
        also=("-i",),
    )
    output: str = flag(
        flags.one_path("PATH"),
        "Where to write the features, such as pos.tsv.gz; - is standard output.",
        default=MISSING,
        also=("-o",),
    )
    job: str | None = flag(
        flags.one_path("DIR"),
        "The folder for the job's plan, results and logs. The default is OUTPUT.job.",
    )
    cpu: int | None = flag(flags.number(1), "Number of workers. The default is one for each core.")


@dataclass(frozen=True)
class TableOutputOptions(Options):
    """Where `frequency` or `evaluate` writes."""

    heading = "Output"
    output: str = flag(
        flags.one_path("PATH"),
        "Where to write the table; - is standard output.",
        default=MISSING,
        also=("-o",),
    )
    force: bool = flag(SWITCH, "Replace the output if it exists.")
    scratch: str | None = flag(
        flags.one_path("DIR"), "The folder for temporary files. By default, the output's folder."
    )


@dataclass(frozen=True)
class FrequencyOptions(Options):
    """The options of `frequency`."""

    heading = "Table of sites"
    format: str | None = flag(
        flags.choice("NAME", *(format.name for format in site_formats.FORMATS)),
        "deepsignal, bedmethyl, modkit, bedgraph or dss. By default the output's name decides, "
        "and a name such as .tsv gets deepsignal's table.",
    )
    bed: bool = flag(SWITCH, "The same as --format bedmethyl.")
    each: bool = flag(SWITCH, "Write a table for each file of calls. Put {name} into -o.")
    combine_strands: bool = flag(SWITCH, "Add up the two strands of each CpG.")
    min_coverage: int = flag(flags.number(1), "Leave out sites with fewer calls.", default=1)
    prob_cf: float = flag(
        Value("C", lambda _flag, value: value, float),
        "Ignore ambiguous calls, for which |prob_0 - prob_1| < C.",
        default=0,
        also=("--prob_cf",),
    )

    def __post_init__(self) -> None:
        if not 0 <= self.prob_cf <= 1:
            raise UsageError(f"--prob-cf must be a number from 0 to 1, not {self.prob_cf}.")
        if self.bed and self.format not in (None, "bedmethyl"):
            raise UsageError(f"--bed contradicts --format {self.format}. Give one of them.")

    @property
    def requested_format(self) -> str | None:
        """The name of the format that the flags ask for, if they ask for any."""
        return "bedmethyl" if self.bed else self.format


@dataclass(frozen=True)
class EvaluateOptions(Options):
    """The options of `evaluate`."""

    heading = "Evaluation"
    positive: tuple[str, ...] = flag(
        flags.several_paths("CALLS"), "Calls on sites that are known to be modified.", default=()
    )
    negative: tuple[str, ...] = flag(
        flags.several_paths("CALLS"), "Calls on sites that are known to be unmodified.", default=()
    )
    frequency: str | None = flag(
        flags.one_path("TABLE"),
        "A table from `frequency`, as deepsignal's table or as bedMethyl, to compare with "
        "--bisulfite.",
    )
    bisulfite: str | None = flag(
        flags.one_path("BED"),
        "Frequencies from bisulphite sequencing, as bedMethyl.",
        also=("--bisulphite",),
    )
    min_bisulfite_coverage: int = flag(
        flags.number(1),
        "Ignore sites that have fewer reads in --bisulfite.",
        default=1,
        also=("--min-bisulphite-coverage",),
    )
    preview: str | None = flag(flags.absolute("FILE.png"), "Draw the results into this image.")

    def __post_init__(self) -> None:
        if self.preview and not self.preview.lower().endswith(".png"):
            raise UsageError(
                f"--preview must be a file name that ends in .png, not {self.preview}."
            )
