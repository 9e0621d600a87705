"""Every flag, keyword, default and key of the release d1405e0. Add to these lists; never edit."""

import inspect

import pytest
from support.helpers import call, cli, job_status, lines, rows, sh, write

import gpushard
from gpushard import api
from gpushard.commands.options import RunRequest

SPLITTING = dict.fromkeys(
    ["shards", "shard_size", "group_by", "header", "format", "dataset", "glob"]
) | dict.fromkeys(["tile", "halo", "align"])
MERGING = {"force": False, "clean": False, "blend": False, "labels": False, "preview": None}
RUNNING = {
    **dict.fromkeys(["model", "python", "input", "output", "gpus", "cpu", "ray", "batch_size"]),
    **dict.fromkeys(["signature", "columns", "keep_columns", "precision", "corrected_group"]),
    **dict.fromkeys(["basecall_subgroup", "motifs", "mod_loc", "normalize_method", "reference"]),
    **dict.fromkeys(["positions", "kmer_len", "cent_signals_len", "expect", "output_header"]),
    **dict.fromkeys(["output_suffix", "scratch", "track", "stall_timeout"]),
    **dict.fromkeys(["unsafe_model", "allow_nan", "restart", "keep_results"], False),
    "accept_input": False,
    "workers_per_gpu": 1,
    "gpus_per_worker": 1,
    "retries": 2,
}
JOB = {"job": "gpushard-job"}
KEYWORDS = {
    "split": JOB | SPLITTING,
    "run": JOB | RUNNING | SPLITTING | MERGING,
    "merge": JOB | MERGING | {"partial": False, "ffn": None},
    "status": JOB,
}
POSITIONAL = {"split": ["inputs", "more"], "run": ["command"], "merge": ["output"], "status": []}
NUMBERS = {"shards", "cpu", "batch_size", "mod_loc", "kmer_len", "cent_signals_len"}
NUMBERS |= {"output_header", "workers_per_gpu", "gpus_per_worker", "retries", "stall_timeout"}
REPEATED = {"input", "track", "dataset", "glob"}
OTHER_SPELLINGS = {
    "input": ["-i"],
    "output": ["-o"],
    "reference": ["--reference_path"],
    **{name: [f"--{name}"] for name in ("corrected_group", "basecall_subgroup", "mod_loc")},
    **{name: [f"--{name}"] for name in ("normalize_method", "kmer_len", "cent_signals_len")},
}
REQUIRED = {"split": ["in.txt"], "run": [], "merge": ["-o", "out.txt"], "status": ["--json"]}


@pytest.fixture
def keywords_of(monkeypatch):
    """What the command line hands to the API's function, with its defaults filled in."""

    def keywords(name, *words):
        given = {}
        monkeypatch.setattr(api, name, lambda *_, **keywords: given.update(keywords))
        monkeypatch.setattr(RunRequest, "of", given.update)  # `run` spares itself the status
        monkeypatch.setattr("gpushard.commands.run.run_job", lambda _: None)
        call(name, *REQUIRED[name], *words)
        return KEYWORDS[name] | given

    return keywords


@pytest.mark.parametrize("name", KEYWORDS)
def test_the_apis_keywords_and_defaults(name):
    parameters = inspect.signature(getattr(gpushard, name)).parameters
    assert list(parameters)[: len(POSITIONAL[name])] == POSITIONAL[name]
    assert {key: parameters[key].default for key in KEYWORDS[name]} == KEYWORDS[name]
    assert issubclass(gpushard.Error, Exception)


@pytest.mark.parametrize("name", KEYWORDS)
def test_the_command_line_has_the_same_defaults(keywords_of, name):
    found = keywords_of(name)
    for key, default in KEYWORDS[name].items():
        assert found[key] == default or (key in REPEATED and not found[key]), key


@pytest.mark.parametrize("name", KEYWORDS)
def test_every_spelling_reaches_its_keyword(keywords_of, name):
    for key, default in KEYWORDS[name].items():
        for flag in ("--" + key.replace("_", "-"), *OTHER_SPELLINGS.get(key, ())):
            if key == "header":
                assert keywords_of(name, "--header")[key] is True
                assert keywords_of(name, "--no-header")[key] is False
            elif default is False:
                assert keywords_of(name, flag)[key] is True
            elif key in REPEATED:
                assert list(keywords_of(name, flag, "a", flag, "b")[key]) == ["a", "b"]
            else:
                assert keywords_of(name, flag, "7")[key] == (7 if key in NUMBERS else "7"), flag


def test_submit_takes_runs_flags_and_its_own():
    shown = call("submit --help").stdout.replace(",", " ").split()
    for key in KEYWORDS["run"].keys() - {"gpus", "ray"}:
        assert "--" + key.replace("_", "-") in shown
    assert "--wait" in shown
    rows()
    submit = "submit --dry-run -i in.txt -o out.txt --tasks 3"
    assert "requeues_left=$((3 - " in call(f"{submit} -- cat").stdout
    own = "--gpus-per-task 2 --time 10 --merge-queue m --account a --max-requeues 5 "
    own += "--setup one --setup two --sbatch=--qos=x --sbatch=--nice"
    for spelled in ("--memory 1G --cpus 4 --queue q", "--mem 1G --cpus-per-task 4 --partition q"):
        script = call(f"{submit} {own} {spelled} -- cat").stdout
        directives = "array=0-2 gres=gpu:2 time=10 partition=m account=a qos=x nice mem=1G"
        for directive in (*directives.split(), "cpus-per-task=4", "partition=q"):
            assert f"#SBATCH --{directive}\n" in script
        assert "\none\ntwo\n" in script and "requeues_left=$((5 - " in script


def test_the_other_commands_flags():
    write("calls", "chr1\t5\t+\t5\tread\tt\t0.25\t0.75\t1\tACG\n")
    cli("frequency calls -o out")
    assert lines("out")[0].endswith("ACG")
    cli("frequency calls --output out --force --bed --prob-cf 0.5 --scratch tmp")
    assert lines("out")[0].endswith("100")
    cli("frequency calls -o out --force --prob_cf 0.6")
    assert lines("out") == []
    assert "--gpus 0" in cli("gpus --gpus 0", status=2)
    assert "not an empty folder" in cli("demo --folder .", status=2)
    assert call("--version").stdout.startswith("gpushard 0.")
    assert "Usage" in call("-h").stdout
    cli("", status=2), cli("run --no-such-flag", status=2), cli("merge", status=2)


def test_the_keys_of_status():
    rows()
    cli("run -i in.txt --shards 2 --retries 0", *sh("[ $1 = 0 ] && cat"), status=1)
    status = job_status()
    assert status == gpushard.status()
    keys = "job state inputs worker shards records_in records_out records_per_second seconds_left "
    assert status.keys() >= {*(keys + "runs running failed devices notes").split()}
    assert status["shards"].keys() >= {"total", "done", "running", "failed", "waiting"}
    assert status["failed"][0].keys() >= {"shard", "place", "device", "cause", "log", "log_tail"}
    keys = "host device shards records records_per_worker_second retired"
    assert status["devices"][0].keys() >= {*keys.split()}
