"""What a report says, and where it is written."""

import html
import os
import re
import shutil

import pytest
from support.helpers import JOB, cli, python, read, result_of, rows, sh, write
from support.histories import Simulation, simulate
from support.places import DATA

import gpushard

pytestmark = pytest.mark.slow


def verdict():
    page = gpushard.report().read_text()
    return html.unescape(re.search(r'id="verdict">(.*?)</p>', page)[1])


@pytest.mark.parametrize(
    ("simulation", "expected"),
    [
        (Simulation(), "The GPUs limited"),
        (Simulation(busy=0.3), "Decoding or other work on the CPU limited"),
        (Simulation(preparing=30), "Decoding limited"),
        (Simulation(waiting=30), "Reading limited"),
        (Simulation(storing=30), "The cost of each shard limited"),
        (Simulation(loading=900), "Start-up limited"),
        (Simulation(last_load_delay=900), "Start-up on one GPU limited the speed: GPU 3"),
        (Simulation(merging=900), "Merging limited"),
        (Simulation(gpus=30), "Too few or uneven shards limited"),
        (Simulation(slowness={2: 3}), "One slow GPU limited the speed: GPU 2 took"),
        (Simulation(slowness={2: 30}), "One slow GPU or one slow shard limited the speed: GPU 2"),
    ],
)
def test_the_first_sentence_names_the_cause(simulation, expected):
    rows()
    cli("run -i in.txt --shard-records 1", *python("b"))
    simulate(JOB, simulation)
    assert verdict().startswith(expected)


WORKERS = """
    import atexit, time
    def decode(line):
        time.sleep(0.2)
        return line
    def same(batch):
        return batch
    class Slow:
        def __init__(self):
            time.sleep(4)
        def __call__(self, batch):
            return batch
    def lingers(batch):
        atexit.unregister(time.sleep)
        atexit.register(time.sleep, 4)
        return batch
"""
ONE_BAD_GPU = sh("cat; if [ $CUDA_VISIBLE_DEVICES = 1 ]; then sleep 8; else sleep 0.2; fi")


@pytest.mark.processes
@pytest.mark.parametrize(
    ("flags", "words", "expected"),
    [
        ("--gpus 0 --prepare w.py:decode --prepare-workers 1 --python w.py:same", (), "Decoding"),
        ("--python w.py:Slow", (), "Start-up limited"),
        ("--shards-per-start 1", ONE_BAD_GPU, "One slow GPU .* GPU 1 took"),
    ],
)
def test_the_cause_of_a_real_run_on_simulated_gpus(two_gpus, flags, words, expected):
    rows()
    write("w.py", WORKERS)
    cli(f"run -i in.txt --shards 4 {flags}", *words)
    assert re.match(expected, verdict())


@pytest.mark.processes
def test_a_gpu_with_a_shorter_span_is_not_taken_for_a_slow_one(two_gpus):
    rows()
    cli("run -i in.txt --shards 10 --shards-per-start 8", *sh("sleep 3; cat"))
    assert "slow GPU" not in verdict()


@pytest.mark.processes
def test_a_worker_that_is_slow_to_end_is_not_idle():
    rows(), write("w.py", WORKERS)
    cli("run -i in.txt --python w.py:lingers")
    idle = re.search(r"<dt>(\d+)% idle", gpushard.report().read_text())
    assert not idle or int(idle[1]) < 15


@pytest.mark.parametrize("job", sorted(DATA.glob("frozen-*/*")), ids=lambda path: path.name)
def test_every_frozen_job_gets_a_report(job):
    shutil.copytree(job, ".", dirs_exist_ok=True)
    assert "For a methods section" in gpushard.report().read_text()


def test_a_failed_merge_is_not_reported_as_done():
    rows()
    cli("run -i in.txt", *python("[{'x': float('inf')}] * len(b)"))
    cli("merge -o out.jsonl", status=None)
    cli("run")
    assert not os.path.exists("out.jsonl")
    assert 'class="state failed"' in gpushard.report().read_text()


def test_the_page_replaces_only_a_report_and_is_as_private_as_the_job():
    rows()
    os.chmod("in.txt", 0o600)
    cli("split in.txt")
    assert "must end with .html" in cli("report -o in.txt --force", status=2)
    write("mine.html", "mine")
    assert "--force" in cli("report -o mine.html", status=2) and read("mine.html") == "mine"
    cli("report -o mine.html --force")
    cli("report"), cli("report")
    assert "No shard has finished" in read("report.html")
    assert os.stat("report.html").st_mode & 0o077 == 0
    assert "There is no job" in cli("report --job absent", status=2)


def test_a_damaged_history_does_no_harm():
    rows()
    cli("run -i in.txt --shards 4 -- cat")
    for file in JOB.glob("history/*.events"):
        file.write_bytes(file.read_bytes()[:50])
    write(JOB / "history/x.json", "[1]")
    assert "No run has recorded 4 results" in gpushard.report().read_text()
    result_of(0).write_text(result_of(0).read_text().upper())
    assert "shard 0 is damaged" in gpushard.report().read_text()


def test_a_killed_run_gets_the_results_that_it_did_not_record():
    rows()
    cli("run -i in.txt --shards 4 -- cat")
    (record,) = JOB.glob("history/*.json")
    write(record, read(record).replace('"done"', '"killed"'))
    record.with_suffix(".events").unlink()
    page = gpushard.report().read_text()
    assert "earlier release" not in page and "not recorded" not in page and "under gpushard" in page


def test_the_methods_name_a_failed_sample_and_a_device_counts_only_kept_shards():
    write("in/a.txt", "1\n"), write("in/empty.txt", "")
    line = "run --each -i in --rerun-changed -- cat"
    cli(line, status=2)
    write("in/a.txt", "22\n")
    cli(line, status=2)
    page = gpushard.report().read_text()
    assert "Of 2 samples, 1 failed" in page
    assert re.search(r'CPU</td>\s*<td.*?</td>\s*<td class="number">(\d+)', page)[1] == "1"
