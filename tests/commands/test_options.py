"""Each flag is declared once, and all else follows from that."""

import inspect
import shlex
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from support.helpers import call, cli, rows

import gpushard
from gpushard.base import flags
from gpushard.commands.options import GROUPS
from gpushard.job.worker_spec import WorkerSpec
from gpushard.runner.identity import identify
from gpushard.runner.workers import description, worker_table
from gpushard.runner.workers.command.options import CommandOptions
from gpushard.runner.workers.discovery.words import Discovered

DECLARED = [flag for group in GROUPS for flag in flags.declared(group)]


def test_the_apis_keywords_are_the_declared_flags_with_their_defaults():
    declared = {flag.name: flag.default for flag in DECLARED}
    assert len(declared) == len(DECLARED)
    seen = set()
    for function in (gpushard.split, gpushard.run, gpushard.merge, gpushard.status):
        for name, parameter in inspect.signature(function).parameters.items():
            if parameter.default is not parameter.empty and name != "inputs":
                assert parameter.default in (None, declared[name])  # None stands for the default
                seen.add(name)
    assert declared.keys() - seen == {"extract", "label"}  # Only `extract` sets these two.


def test_submit_passes_each_flag_to_the_job_that_needs_it():
    rows()
    tasks = "--workers-per-gpu=2 --retries=0 --stall-timeout=0.0 --scratch=/tmp --keep-results"
    own = "--accept-input --shards 3 --force --clean"
    shown = call(f"submit --dry-run --tasks 1 -i in.txt -o out {tasks} {own} -- cat").stdout
    run, merge = (shlex.split(line) for line in shown.splitlines() if " -m gpushard " in line)
    assert run[6:] == [*tasks.split(), "--", "cat", "&"]
    assert merge[6:8] == ["--force", "--clean"]


def test_a_new_flag_is_saved_watched_and_passed_on_without_further_code(monkeypatch):
    @dataclass(frozen=True)
    class Seeded(CommandOptions):
        seed: int | None = flags.flag(flags.number(0), "A seed.")

    group = flags.build(Seeded, {"command": ["cat"], "seed": 0})
    command = worker_table.WorkerKind("a command", (Seeded,), worker_table.KINDS[-1].module)
    monkeypatch.setattr(worker_table, "KINDS", (command,))
    worker = WorkerSpec(".", (group,))
    assert identify(worker).identity.arguments["--seed"] == 0
    assert flags.to_arguments(group) == ["--seed=0", "--", "cat"]
    assert WorkerSpec.from_json(worker.to_json(), [Seeded]) == worker
    with pytest.raises(gpushard.Error, match=r"newer gpushard and has unknown options \(seed\)"):
        WorkerSpec.from_json(worker.to_json(), [CommandOptions])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--signature s -- cat", "--signature applies only to --model"),
        ("--mod-loc 0 -- cat", "--mod-loc applies only to --model"),
        ("--output-header 1 --python w.py:f", "--output-header applies only to a command"),
        ("--python w.py:f -- cat", "exactly one worker"),
        ("--force -- cat", "--force affects only the merge"),
        ("--restart --keep-results -- cat", "Give one"),
        ("--format xml -- cat", "--format takes lines, tsv"),
        ("--stall-timeout nan -- cat", "a number of seconds"),
        ("-- cp {output} {output_dir}", "not both"),
    ],
)
def test_flags_that_do_not_go_together(words, message):
    rows()
    assert message in cli(f"run -i in.txt {words}", status=2)


def test_the_flag_that_selects_a_new_kind_is_part_of_its_identity(monkeypatch):
    @dataclass(frozen=True)
    class Repeat(flags.Options):
        repeat: int | None = flags.flag(flags.number(0), "How often.")

    module = SimpleNamespace(
        describe=lambda _: description.Description(), files=lambda *_, **__: Discovered()
    )
    monkeypatch.setattr(
        worker_table, "KINDS", (worker_table.WorkerKind("--repeat", (Repeat,), lambda: module),)
    )
    never, twice = (WorkerSpec(".", (Repeat(times),)) for times in (0, 2))
    assert identify(never).identity != identify(twice).identity
    assert worker_table.label(never) == "--repeat 0"


def test_an_empty_flag_of_another_kind_is_no_change_of_worker():
    rows()
    cli("run -i in.txt --model= --python= -- cat")
    assert "Nothing to run" in cli("run -- cat")


@pytest.mark.parametrize("output", [["out"], b"out", True, sys.stdout])
def test_a_value_of_the_wrong_type_does_not_become_a_files_name(output):
    rows()
    with pytest.raises(gpushard.Error, match="--output takes a single string"):
        gpushard.run(["cat"], input="in.txt", output=output)
