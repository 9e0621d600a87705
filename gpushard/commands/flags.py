"""The command line's flags: a type, a placeholder and a help text for each argument of the API."""

import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Annotated, Any

import typer


@dataclass(frozen=True)
class Flag:
    type: Any
    metavar: str | None
    help: str
    spellings: tuple[str, ...] = ()  # by default the argument's name


def _both(kind: type, name: str, help: str) -> Flag:
    """Under our spelling and deepsignal's."""
    return Flag(
        kind, "N" if kind is int else "NAME", help, (f"--{name.replace('_', '-')}", f"--{name}")
    )


_PANELS = {
    "Job": {
        "input": Flag(list[str], "PATH", "Split this first. Repeat for more.", ("-i", "--input")),
        "output": Flag(str, "PATH", "Merge into this; - is standard output.", ("-o", "--output")),
        "job": Flag(str, "DIR", "The job folder."),
    },
    "Worker (or give a command after --)": {
        "model": Flag(str, "PATH", "A Keras file, a SavedModel or a deepsignal checkpoint."),
        "python": Flag(str, "FILE.py:NAME", "A function or class to call with each batch."),
        "batch_size": Flag(int, "N", "Records in each call of a model or Python worker."),
        "signature": Flag(str, "NAME", "Which of a SavedModel's signatures to call."),
        "columns": Flag(str, "LIST", "The model's features: names, numbers or ranges, as 2-9,x."),
        "keep_columns": Flag(str, "LIST", "Columns or datasets to carry into a model's output."),
        "unsafe_model": Flag(bool, None, "Let a Keras file that you trust run its own code."),
        "precision": Flag(str, "TYPE", "float32 (default), tf32, float16 or bfloat16."),
        "expect": Flag(str, "rows|nonempty|any", "What a shard's output must hold to count."),
        "allow_nan": Flag(bool, None, "Accept NaN from a model or Python worker."),
        "output_header": Flag(int, "N", "Header lines that begin each output of a command."),
        "output_suffix": Flag(str, "SUFFIX", "The suffix of {output}; by default the input's."),
        "scratch": Flag(str, "DIR", "Where {input} is put; by default $TMPDIR."),
        "track": Flag(list[str], "PATH", "A further file or folder that results depend on."),
    },
    "Reads (fast5 files with a deepsignal checkpoint)": {
        "corrected_group": _both(str, "corrected_group", "Tombo's; RawGenomeCorrected_000."),
        "basecall_subgroup": _both(str, "basecall_subgroup", "By default BaseCalled_template."),
        "motifs": Flag(str, "LIST", "IUPAC motifs to call, by default CG."),
        "mod_loc": _both(int, "mod_loc", "The called base's place in the motif, from 0."),
        "normalize_method": _both(str, "normalize_method", "mad (default) or zscore."),
        "reference": Flag(
            str, "FASTA", "Gives pos_in_strand.", ("--reference", "--reference_path")
        ),
        "positions": Flag(str, "FILE", "Call only these: lines of contig, position and strand."),
        "kmer_len": _both(int, "kmer_len", "By default from the checkpoint's name, or 17."),
        "cent_signals_len": _both(int, "cent_signals_len", "Likewise, or 360."),
    },
    "Devices": {
        "gpus": Flag(str, "LIST", "Such as 0,1, counted within those on offer; by default all."),
        "cpu": Flag(int, "N", "Run N workers with no GPU."),
        "workers_per_gpu": Flag(int, "N", "Workers that share each GPU."),
        "gpus_per_worker": Flag(int, "N", "GPUs for each worker, if it drives several."),
        "ray": Flag(str, "ADDRESS", "Use every GPU of a Ray cluster: auto, or HOST:PORT."),
    },
    "Slurm": {
        "tasks": Flag(int, "N", "Tasks in the array, whatever the number of shards."),
        "gpus_per_task": Flag(int, "N", "By default one worker's, or none with --cpu."),
        "time": Flag(str, "HH:MM:SS", "Each task's time limit."),
        "memory": Flag(str, "SIZE", "Each task's memory, such as 16G.", ("--memory", "--mem")),
        "cpus": Flag(int, "N", "Each task's cores.", ("--cpus", "--cpus-per-task")),
        "queue": Flag(str, "NAME", "The partition.", ("--queue", "--partition")),
        "merge_queue": Flag(str, "NAME", "Another partition for the merge, which has no GPU."),
        "account": Flag(str, "NAME", "The account to charge."),
        "setup": Flag(list[str], "LINE", "A shell line to run first, such as 'module load cuda'."),
        "sbatch": Flag(list[str], "OPTION", "A further option, as in --sbatch=--qos=long."),
        "max_requeues": Flag(int, "N", "How often a pre-empted or timed-out task is requeued."),
        "dry_run": Flag(bool, None, "Print the scripts, and change nothing."),
        "wait": Flag(bool, None, "Wait for the end, and exit 0 only if the job is complete."),
    },
    "Faults and changes": {
        "retries": Flag(int, "N", "Further attempts at a shard that failed."),
        "stall_timeout": Flag(
            float, "SECONDS", "End a worker silent for this long; 0 is never. By default it adapts."
        ),
        "restart": Flag(bool, None, "Discard the job's results and begin again."),
        "keep_results": Flag(bool, None, "Keep the results although the worker has changed."),
        "accept_input": Flag(bool, None, "Go on with an input that was only touched or copied."),
    },
    "Splitting": {
        "shards": Flag(int, "N", "How many shards; by default from 16 to a few hundred."),
        "shard_size": Flag(str, "SIZE", "Or their size, such as 512MB or 2GiB."),
        "group_by": Flag(str, "COLUMN", "Keep consecutive rows with one value here together."),
        "header": Flag(bool, None, "Whether the first row is a header.", ("--header/--no-header",)),
        "format": Flag(str, "FORMAT", "lines, tsv, csv, jsonl, fasta or fastq."),
        "dataset": Flag(list[str], "PATH", "An HDF5 dataset. Repeat for aligned ones."),
        "glob": Flag(list[str], "PATTERN", "A folder's files to take, such as '*.fast5'."),
    },
    "Volumes": {
        "tile": Flag(
            str, "Z,Y,X", "Cut an image or volume into tiles of this size, plus the halo."
        ),
        "halo": Flag(str, "Z,Y,X", "Voxels of its neighbours that a tile gets on each side."),
        "align": Flag(str, "N", "Begin and end tiles at multiples of a network's pooling factor."),
        "blend": Flag(bool, None, "Average the overlaps with weights, instead of cropping them."),
        "labels": Flag(bool, None, "Join the tiles' labels into one segmentation."),
        "preview": Flag(str, "FILE.png", "Draw the result's middle slices, with the tile grid."),
        "ffn": Flag(str, "DIR", "Join the subvolumes that FFN wrote here. It needs no job."),
    },
    "Merging": {
        "force": Flag(bool, None, "Replace an output that this job did not write."),
        "clean": Flag(bool, None, "Remove the shard results once they are merged."),
        "partial": Flag(bool, None, "Merge what is done, report the gaps, and exit 1."),
    },
}
_FLAGS = {name: (panel, flag) for panel, flags in _PANELS.items() for name, flag in flags.items()}


def like(
    api: Callable[..., object], without: Container[str] = ()
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorate a command that takes `**flags`, so that typer offers it those of `api` too."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        own = list(inspect.signature(command).parameters.values())[:-1]
        offered = inspect.signature(api).parameters.values()
        parameters = [_option(p) if p.name in _FLAGS else p for p in own]
        parameters += [_option(p) for p in offered if p.name in _FLAGS and p.name not in without]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


def _option(parameter: inspect.Parameter) -> inspect.Parameter:
    panel, flag = _FLAGS[parameter.name]
    option = typer.Option(
        *(flag.spellings or ["--" + parameter.name.replace("_", "-")]),
        metavar=flag.metavar or "",
        help=flag.help,
        rich_help_panel=panel,
        show_default=bool(parameter.default),
    )
    kind = flag.type | None if parameter.default is None else flag.type
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=Annotated[kind, option])
