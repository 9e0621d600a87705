"""Cross the features of `run` with kills, edits, deleted results and two runs at once.

Usage: python -m support.crossing FIRST_SEED COUNT, with tests/ on PYTHONPATH.
A seed fixes a scenario's flags and events, though not their timing. Every output is compared with
an unsharded result that is worked out here.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from gpushard.base import processes
from support.helpers import TRACEBACK
from support.places import GPUSHARD

FUNCTION = """\
import time
def g(record, ref):
    if "bad" in str(record):
        raise ValueError("a bad record")
    return ["CODE", open(ref).read().strip(), record]
def f(batch, ref, log):
    time.sleep(0.03)
    with open(log, "a") as file:
        file.write("called\\n")
    if type(batch) is list and type(batch[0]) is list:  # The preparer has read the reference.
        rows = [row if isinstance(row, str) else "\\t".join(row) for _, _, row in batch]
        return [f"{code} {word} {row}" for (code, word, _), row in zip(batch, rows)]
    if isinstance(batch, dict):
        batch = ["\\t".join(pair) for pair in zip(*batch.values())]
    batch = [row if isinstance(row, str) else "\\t".join(row) for row in batch]
    if any("bad" in row for row in batch):
        raise ValueError("a bad record")
    word = open(ref).read().strip()
    return [f"CODE {word} {row}" for row in batch]
"""
#: Its arguments are the reference, a log, and then what `SOURCES` gives. It has no pipeline, so it
#: fails if any of its processes is killed.
SCRIPT = """\
sleep 0.03
echo called >>"$2"
word=$(cat "$1") && rows=$(SOURCE) || exit 1
awk -v word="$word" '{ print "CODE", word, $0 }' TARGET <<END
$rows
END
"""
SOURCES = {
    "stdin": ("cat", []),
    "input": ('cat "$3"', ["{input}"]),
    "paired": ('paste "$3" "$4"', ["{input}", "{input2}"]),
    "record": ("printf '%s\\n' \"$3\"", ["{record}"]),
    "join": ('cat "$3"', ["{input}", "{output_dir}"]),
}
FEEDING = ["--prepare=w.py:g", "--batch-budget=20"]


class Scenario:
    def __init__(self, folder, seed):
        self.folder, self.rng = folder, random.Random(seed)
        self.kind = self.rng.choice([*SOURCES, "python", "python", "interpreter"])
        self.is_python = self.kind not in SOURCES
        self.is_paired = self.kind == "paired" or (self.is_python and self.chance(0.3))
        self.skips = self.is_python and self.chance(0.5)
        self.each, self.cleans = self.chance(0.5), self.chance(0.3)
        self.on_change = self.rng.choice(["--rerun-changed"] * 3 + ["--restart", "--keep-results"])
        self.spans = self.kind in ("stdin", "input", "paired") and self.chance(0.6)
        self.reference = self.rng.choice(["ref.fa", "genome.fa.out", "weights", "run.log"])
        self.names = ["a", "b", "c"] if self.each else ["a"]
        self.rows, self.past_rows = {}, {name: [] for name in self.names}
        self.code = self.word = 0
        self.events = Counter()
        self.feeding = []
        if self.is_python:
            self.feeding = [flag for flag in FEEDING if self.chance(0.5)]
        for name in ("in1", "in2", "out"):
            (folder / name).mkdir()
        for name in self.names:
            self.edit_input(name)
        self.edit_code(), self.edit_reference()

    def __str__(self):
        return " ".join(self.command())

    def chance(self, share):
        return self.rng.random() < share

    def write(self, name, text):
        """Whole, as an editor would. A worker that reads half a file is the user's own risk."""
        (self.folder / "draft").write_text(text)
        (self.folder / "draft").replace(self.folder / name)

    def edit_input(self, name):
        count = len(self.rows[name]) if name in self.rows else self.rng.randrange(3, 12)
        rows = [f"{name}-{self.rng.randrange(10**8):08}" for _ in range(count)]
        if self.skips:
            rows[self.rng.randrange(count)] = f"{name}-bad"
        if name not in self.rows:
            self.write(f"in2/{name}.txt", "".join(f"mate{n}\n" for n in range(count)))
        self.rows[name] = rows
        self.past_rows[name].append(rows)
        self.write(f"in1/{name}.txt", "".join(f"{row}\n" for row in rows))

    def edit_code(self):
        self.code += 1
        if self.is_python:
            self.write("w.py", FUNCTION.replace("CODE", f"v{self.code}"))
            return
        script = SCRIPT.replace("SOURCE", SOURCES[self.kind][0]).replace("CODE", f"v{self.code}")
        self.write("w.sh", script.replace("TARGET", '>"$4/all"' if self.kind == "join" else ""))

    def edit_reference(self):
        self.word += 1
        self.write(self.reference, f"w{self.word}\n")

    def expected(self, rows, code, word):
        if self.is_paired:
            rows = [f"{row}\tmate{n}" for n, row in enumerate(rows)]
        return [f"v{code} w{word} {row}" for row in rows if "bad" not in row]

    def command(self, *more):
        sides = ["in1", "in2"] if self.is_paired else ["in1"]
        words = [f"--input={side}" if self.each else f"--input={side}/a.txt" for side in sides]
        words += ["--format=lines", "--shard-records=2", "--cpu=2", *self.merging("out"), *more]
        given = {
            "--each": self.each,
            "--expect=nonempty": self.kind == "join",
            "--paired": self.is_paired,
            "--clean": self.cleans,
            "--skip-bad=3": self.skips,
            "--shards-per-start=3": self.spans,
            f"--interpreter={sys.executable}": self.kind == "interpreter",
        }
        words += [flag for flag, is_given in given.items() if is_given]
        if self.is_python:
            params = [f"--param=ref={self.reference}", "--param=log=notes"]
            return ["run", *words, "--python=w.py:f", *params, *self.feeding]
        return ["run", *words, "--", "sh", "w.sh", self.reference, "notes", *SOURCES[self.kind][1]]

    def merging(self, folder):
        output = f"--output={folder}/{'{name}' if self.each else 'a'}"
        return [output, "--join=all"] if self.kind == "join" else [output]

    def start(self, words):
        return subprocess.Popen(
            [*GPUSHARD, *words], cwd=self.folder, stderr=subprocess.PIPE, text=True
        )

    def output(self, name, folder="out"):
        path = self.folder / folder / name
        with suppress(FileNotFoundError):
            return (path / "all" if self.kind == "join" else path).read_text().splitlines()
        return None

    def check_is_a_version(self, name, folder="out", *, may_have_gaps=False):
        """An output must be from one version of the input, and of the worker."""
        if (found := self.output(name, folder)) is None:
            return
        workers = {tuple(line.split()[:2]) for line in found}
        assert len(workers) <= 1 or self.on_change == "--keep-results", found
        ours = [line.split(" ", 2)[2] for line in found]
        for rows in self.past_rows[name]:
            theirs = [line.split(" ", 2)[2] for line in self.expected(rows, 0, 0)]
            if ours == ([row for row in theirs if row in ours] if may_have_gaps else theirs):
                return
        raise AssertionError(f"{folder}/{name} is of no version of its input: {found}")

    def check_is_current(self):
        for name in self.names:
            self.check_is_a_version(name)
            found, right = self.output(name), self.expected(self.rows[name], self.code, self.word)
            if self.on_change == "--keep-results":  # which lets earlier workers' results stand
                found, right = ([line.split(" ", 2)[2] for line in one] for one in (found, right))
            assert found == right, (name, found, right)

    def disturb(self, runs):
        """Do one thing. Returns whether it may rightly make a run fail."""
        choices = ["kill run", "kill worker", "delete", "reference", "code", "touch", "partial"]
        if self.on_change == "--rerun-changed":
            choices.append("input")
        event, victim = self.rng.choice(choices), self.rng.choice(runs)
        self.events[event] += 1
        if event == "kill run":
            victim.send_signal(self.rng.choice([signal.SIGKILL, signal.SIGTERM]))
        elif event == "kill worker" and victim.poll() is None:
            for pid in processes.descendants(victim.pid)[-1:]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        elif event == "delete":
            results = sorted(self.folder.glob("gpushard-job/**/results/*/*.*-*-*"))
            for path in self.rng.sample(results, min(2, len(results))):
                subprocess.run(["rm", "-rf", path], check=False)
        elif event == "reference":
            self.edit_reference()
        elif event == "code":
            self.edit_code()
        elif event == "input":
            self.edit_input(self.rng.choice(self.names))
        elif event == "touch":
            (self.folder / self.reference).touch()
        elif event == "partial":
            (self.folder / "partial").mkdir(exist_ok=True)
            merge = self.start(["merge", "--partial", "--force", *self.merging("partial")])
            assert not TRACEBACK.search(merge.communicate()[1])
            for name in self.names:
                self.check_is_a_version(name, "partial", may_have_gaps=True)
        return event not in ("touch", "partial")

    def play(self):
        usual = [] if self.on_change == "--restart" else [self.on_change]
        for _ in range(self.rng.randrange(1, 4)):
            runs = [self.start(self.command(*usual)) for _ in range(self.rng.choice([1, 2]))]
            edits, may_fail = self.edits(), False
            for _ in range(self.rng.randrange(3)):
                time.sleep(self.rng.uniform(0.2, 1.2))
                may_fail |= self.disturb(runs)
            for run in runs:
                said = run.communicate(timeout=200)[1]
                assert not TRACEBACK.search(said), said
                assert run.returncode == 0 or may_fail or self.is_rightly_refused(run, said), said
                if run.returncode == 0 and self.edits() == edits and not may_fail:
                    self.check_is_current()
            for name in self.names:
                self.check_is_a_version(name)
        self.finish(usual)

    def finish(self, usual):
        """Left alone, the job must end with the right output."""
        last = self.start(self.command(*usual))
        said = last.communicate(timeout=200)[1]
        if self.is_rightly_refused(last, said):
            last = self.start(self.command("--restart"))
            said = last.communicate(timeout=200)[1]
        assert last.returncode == 0, said
        self.check_is_current()

    def edits(self):
        return self.events["reference"] + self.events["code"] + self.events["input"]

    def is_rightly_refused(self, run, said):
        """Without --rerun-changed, an edit is refused. So is a new output from cleaned results."""
        if not self.edits() or self.on_change == "--rerun-changed":
            return False
        is_changed = run.returncode == 2 and "not the one that made" in said
        return is_changed or (run.returncode == 1 and self.cleans and "were removed by" in said)


def main():
    first, count = map(int, sys.argv[1:])
    events, faults = Counter(), 0
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            scenario = Scenario(Path(folder), seed)
            try:
                scenario.play()
            except AssertionError as error:
                faults += 1
                print(f"FAULT {seed}: {scenario} {dict(scenario.events)}\n{error}", flush=True)
            events += scenario.events
    print(f"{count} scenarios, {faults} faults, {dict(events)}")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
