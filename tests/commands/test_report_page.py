"""The report of each kind of job, in a real browser."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import browser as browsers, drivers
from support.helpers import JOB, cli, finish, python, rows, sh, start, tree, wait_for, write
from support.places import DATA

import gpushard

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not browsers.CHROMIUM, reason="Chromium is not installed"),
]
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with browsers.launched() as browser:
        yield browser


@pytest.fixture
def report(browser):
    def make():
        cli("report -o report.html")
        browsers.open_page(browser, "report.html", browsers.PHONE).close()
        return browsers.open_page(browser, "report.html")

    return make


def text(page, selector="body"):
    return page.locator(selector).text_content()


@pytest.mark.processes
def test_a_finished_job_on_simulated_gpus(report, monkeypatch):
    drivers.install(monkeypatch, drivers.cards(2))
    rows()
    write("w.py", "import time\ndef f(b):\n    time.sleep(0.3)\n    return [{'n': x} for x in b]\n")
    cli("run -i in.txt -o out.csv --shards 4 --python w.py:f")
    before = tree(JOB)
    page = report()
    assert tree(JOB) == before
    assert text(page, "#state") == "done" and page.locator("img.chart").count() == 4
    assert text(page, "#rows").splitlines()[:2] == ["n", "row00000"]
    methods = text(page, ".methods")
    assert "40 records, in 4 shards" in methods and "driver 550.54.15" in methods
    assert gpushard.status()["provenance"][0]["files"][0]["sha256"] in methods


def test_a_failed_job_and_then_the_resumed_job(report):
    rows()
    worker = sh(f"cat; [ $1 != 2 -o -e mended ] || {{ echo '{HOSTILE}' >&2; exit 3; }}")
    cli("run -i in.txt -o out.txt --shards 4 --shards-per-start 1", *worker, status=1)
    page = report()
    assert text(page, "#state") == "failed" and "only 3 of the input's 4" in text(page, ".methods")
    assert "Failed: shard 2" in text(page) and HOSTILE in text(page, "#failures ~ pre >> nth=0")
    Path("mended").touch()
    cli("run -o out.txt")
    page = report()
    assert text(page, "#state") == "done" and "1 time" in text(page, "#resumes")
    assert "Failed earlier: shard 2" in text(page)


@pytest.mark.processes
def test_a_running_job_and_then_the_killed_job(report):
    rows()
    gate = sh("cat; [ $1 = 0 ] || sleep 600")
    run = start("run --cpu 1 -i in.txt --shards 2 --shards-per-start 1", *gate)
    wait_for(lambda: any('"success"' in file.read_text() for file in JOB.glob("history/*.events")))
    assert text(report(), "#state") == "running"
    run.kill()
    finish(run, -9)
    page = report()
    assert text(page, "#state") == "stopped" and "was killed" in text(page)


def test_a_job_of_an_earlier_release(report):
    shutil.copytree(DATA / "frozen-1/text", ".", dirs_exist_ok=True)
    page = report()
    assert text(page, "#state") == "failed" and "3 results" in text(page, "#estimated")
    assert "an earlier gpushard" in text(page, ".methods") and text(page, "#rows")


def test_names_records_and_causes_stay_text(report):
    write("in/<script>.txt", f"<script>alert(1)</script>\n{HOSTILE}\n</pre>\n")
    write("in/$x$ é.txt", "a\n")
    worker = python("[x if x[1:4] != 'img' else int(x) for x in b]")
    cli("run --each -i in --shards 1 --skip-bad 1", *worker)
    page = report()
    assert page.get_by_role("cell", name="<script>", exact=True).count() == 1
    assert HOSTILE in text(page, "#skipped + div")
    os.remove("in/$x$ é.txt")
    cli("run --each -i in --shards 1 --skip-bad 1 --rerun-changed", *worker)
    assert text(report(), "#rows") == "<script>alert(1)</script>\n</pre>"


def test_a_volume_before_and_after_its_merge(report):
    np.save("in.npy", np.arange(512, dtype="f4").reshape(8, 8, 8))
    cli("run -i in.npy --tile 4", *python("b"))
    assert "tile 4" in report().locator("img.preview").get_attribute("alt")
    cli("merge -o out.npy --clean")
    assert "out.npy" in report().locator("img.preview").get_attribute("alt")


def test_a_training(report):
    shutil.copytree(DATA / "frozen-4/training", ".", dirs_exist_ok=True)
    page = report()
    assert "loss" in page.locator("img.chart").get_attribute("alt")
    assert "The model was trained for" in text(page, ".methods")
