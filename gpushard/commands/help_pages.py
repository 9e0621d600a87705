"""What each command's --help shows: its common flags, and two examples.

--help-all shows the other flags too. Their texts are declared with the flags themselves.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class HelpPage:
    """The content of one command's short help."""

    #: For each example, a description and the command line.
    examples: tuple[tuple[str, str], ...]
    #: The keywords of the flags to show, in order. None shows every flag.
    common_flags: tuple[str, ...] | None = None


_COMMON_WORKER_FLAGS = ("input", "output", "model", "python")

HELP_PAGES = {
    "split": HelpPage(
        (
            ("Cut a table into 100 shards", "gpushard split features.tsv --shards 100"),
            ("Cut a volume into tiles", "gpushard split stack.tif --tile 128 --halo 16"),
        ),
        ("job", "shards", "shard_size", "each", "group_by", "header", "dataset", "glob", "tile"),
    ),
    "trial": HelpPage(
        (
            ("Try a Python function", "gpushard trial -i texts.jsonl --python embed.py:embed"),
            ("Try a command on two GPUs", "gpushard trial -i reads.fastq --gpus 0,1 -- ./call.sh"),
        ),
        (*_COMMON_WORKER_FLAGS, "gpus", "cpu", "batch_size", "group_by", "tile", "tolerance"),
    ),
    "run": HelpPage(
        (
            (
                "Apply a model on two GPUs",
                "gpushard run -i in.csv -o out.csv --gpus 0,1 --model model.onnx",
            ),
            (
                "Run a program that takes file names",
                "gpushard run -i in.tsv -o out.tsv -- ./predict {input} {output}",
            ),
        ),
        (
            *_COMMON_WORKER_FLAGS,
            "prepare",
            "gpus",
            "cpu",
            "batch_size",
            "shards",
            "each",
            "job",
            "restart",
            "limit",
            "debug",
        ),
    ),
    "submit": HelpPage(
        (
            (
                "Run a job as eight tasks with one GPU each",
                "gpushard submit --tasks 8 -i in.csv -o out.csv --model model.onnx",
            ),
            (
                "Print the scripts without submitting them",
                "gpushard submit --tasks 8 --dry-run -i in.tsv -o out.tsv -- ./predict",
            ),
        ),
        (*_COMMON_WORKER_FLAGS, "tasks", "time", "memory", "queue", "setup", "dry_run", "wait"),
    ),
    "merge": HelpPage(
        (
            ("Write the results as Parquet", "gpushard merge -o out.parquet"),
            ("Merge, and free the results' disk space", "gpushard merge -o out.tsv.gz --clean"),
        ),
        ("output", "job", "force", "clean", "partial", "blend", "labels"),
    ),
    "status": HelpPage(
        (
            ("Show the job in the current folder", "gpushard status"),
            ("Get another job's state for a script", "gpushard status --job run2 --json"),
        )
    ),
    "report": HelpPage(
        (
            ("Report on the job in this directory", "gpushard report -o report.html"),
            ("Report on another job", "gpushard report --job /scratch/calls-job -o calls.html"),
        )
    ),
    "train": HelpPage(
        (
            (
                "Train a Keras model on a table",
                "gpushard train -i a.csv --model m.keras --targets y --epochs 5 -o b.keras",
            ),
            (
                "Train a denoiser on two noisy halves",
                "gpushard train --denoise -i even.mrc -i odd.mrc --steps 5000 -o denoiser",
            ),
        ),
        (
            *("input", "output", "model", "targets", "denoise", "deepsignal"),
            *("epochs", "steps", "batch_size", "gpus", "torchrun"),
        ),
    ),
    "extract": HelpPage(
        (
            ("Label a control sample", "gpushard extract -i control/ --label 0 -o neg.tsv.gz"),
            (
                "Take each site's label from a file",
                "gpushard extract -i reads/ --positions sites.tsv -o features.tsv.gz",
            ),
        ),
        ("input", "output", "label", "positions", "motifs", "mod_loc", "reference", "cpu", "clean"),
    ),
    "frequency": HelpPage(
        (
            ("Write deepsignal's table of sites", "gpushard frequency calls.tsv -o sites.tsv"),
            ("Write bedMethyl", "gpushard frequency calls.tsv.gz -o sites.bed"),
        )
    ),
    "evaluate": HelpPage(
        (
            (
                "Measure the accuracy on two known samples",
                "gpushard evaluate --positive pos.tsv --negative neg.tsv -o accuracy.tsv",
            ),
            (
                "Correlate with bisulphite sequencing",
                "gpushard evaluate --frequency sites.tsv --bisulfite wgbs.bed -o r.tsv",
            ),
        ),
        ("output", "positive", "negative", "frequency", "bisulfite", "preview", "force"),
    ),
    "gpus": HelpPage(
        (
            ("List the GPUs", "gpushard gpus"),
            ("Check that the first two GPUs work", "gpushard gpus --gpus 0,1 --check"),
        )
    ),
    "demo": HelpPage(
        (
            ("Run the demo in a temporary folder", "gpushard demo"),
            ("Keep the demo's files", "gpushard demo --folder demo"),
        )
    ),
}
