"""Every flag, keyword, default and key of each release. Add to these lists; never edit them.

The constants describe d1405e0. `RELEASED` describes 5df1534, and was read from that release's code.
"""

import inspect
import json
import tomllib

import pytest
from support.helpers import call, cli, job_status, lines, rows, sh, write
from support.places import DATA, ROOT

import gpushard
from gpushard import api, cli as command_line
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
RELEASED = json.loads((DATA / "interface-5df1534.json").read_text())


@pytest.fixture
def keywords_of(monkeypatch):
    """What the command line hands to the API's function, with its defaults filled in."""

    def keywords(name, *words):
        given = {}
        monkeypatch.setattr(api, name, lambda *_, **keywords: given.update(keywords))
        monkeypatch.setattr(
            RunRequest, "from_keywords", given.update
        )  # `run` spares itself the status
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
    shown = call("submit --help-all").stdout.replace(",", " ").split()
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


@pytest.mark.slow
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


@pytest.mark.parametrize("name", RELEASED["api"])
def test_5df1534s_functions_keep_their_parameters_and_defaults(name):
    parameters = inspect.signature(getattr(gpushard, name)).parameters
    released = dict(RELEASED["api"][name])
    if name == "run":
        # The default 0 meant "as in the job's last run". None now means that, and 0 turns it off.
        assert released["skip_bad"] == ["KEYWORD_ONLY", 0]
        released["skip_bad"] = ["KEYWORD_ONLY", None]
    if name == "split":
        released["inputs"] = [*released["inputs"], None]  # `sheet` can take its place.
    positional = [key for key, (kind, *_) in released.items() if "POSITIONAL" in kind]
    assert list(parameters)[: len(positional)] == positional
    for key, (kind, *default) in released.items():
        assert parameters[key].kind.name == kind, key
        assert parameters[key].default == (default[0] if default else inspect.Parameter.empty), key
    for key in parameters.keys() - released.keys():
        assert parameters[key].default is not inspect.Parameter.empty, key


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_5df1534s_commands_keep_their_flags(name):
    options = command_line.app.commands[name].params
    by_flag = {flag: option for option in options for flag in option.opts + option.secondary_opts}
    required = set()
    for released in RELEASED["commands"][name].values():
        (option,) = {by_flag[flag] for flag in released["flags"]}
        assert ("switch" if option.is_flag else option.type.name) == released["takes"], option.name
        if released["repeated"]:
            assert option.flag.value.repeated, option.name
        if released["required"]:
            required.add(option)
    assert {option for option in by_flag.values() if option.required} <= required | {
        option for option in options if option.param_type_name == "argument"
    }


@pytest.mark.parametrize("name", ["split", "run", "merge", "status"])
def test_5df1534s_flags_reach_their_keywords(keywords_of, name):
    for key, released in RELEASED["commands"][name].items():
        flag = released["flags"][0]
        if key == "as_json":
            continue
        if released["takes"] == "switch":
            assert keywords_of(name, flag)[key] is True
        elif released["repeated"]:
            assert list(keywords_of(name, flag, "a", flag, "b")[key]) == ["a", "b"]
        else:
            expected = "7" if released["takes"] == "text" else 7
            assert keywords_of(name, flag, "7")[key] == expected, flag


@pytest.mark.processes
def test_the_keys_that_5df1534_added(two_gpus):
    rows(name="in/a.txt")
    status = gpushard.run(["cat"], input="in", each=True)
    assert status["records_skipped"] == 0
    assert status["samples"][0].keys() >= {"name", "state", "shards", "shards_done", "cause"}
    keys = "gpu entry name memory usable fault runtimes"
    assert gpushard.gpus()[0].keys() >= {*keys.split()}
    forecast = gpushard.trial(["cat"], input="in/a.txt", job="other")
    keys = "workers start_up_seconds records_per_worker_second seconds result_bytes output_bytes "
    assert forecast.keys() >= {*(keys + "seconds_with_spans").split()}
    training = gpushard.train(["true"], job="trained", cpu=1)
    keys = "state cause step steps epoch loss best_step best_validation_loss records_per_second "
    assert training.keys() >= {*(keys + "seconds_left checkpoint_step").split()}
    assert gpushard.status(job="trained")["training"] == training


def test_the_version_is_above_every_earlier_releases():
    earlier_releases = {"d1405e0": (0, 1, 0), "5df1534": (0, 1, 0)}
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert tuple(map(int, version.split("."))) > max(earlier_releases.values())
