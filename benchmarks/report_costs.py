"""What a report costs for a very large job, and what recording its history costs a run.

The large job's history is simulated. Its peer is `status`, which reads the same receipts. The cost
of recording is the CPU time of the recorder's calls for one shard, including the saving. It is
compared with the time that a real run takes for each further empty shard.
"""

import time
from statistics import median

from common import gpushard, report, workspace
from support.histories import Simulation, simulate

from gpushard.commands import run, worker_generation
from gpushard.commands.options import RunRequest
from gpushard.job import Job, generations
from gpushard.runner.progress.recorder import Recorder
from gpushard.runner.scheduling.slots import Slot

SHARDS, GPUS, ROUNDS = 100_000, 64, 3
WORKER = ("--cpu", 1, "--python", "worker.py:same")


def make_simulated_job(root, name, shards, simulation):
    (root / "rows.txt").write_text("".join(f"{number:07}\n" for number in range(shards)))
    job = Job.at(root / name)
    gpushard("split", "rows.txt", "--shard-records", 1, "--job", name, cwd=root)
    (root / "worker.py").write_text("same = list.copy\n")
    request = RunRequest.from_keywords({"job": job.root, "python": f"{root}/worker.py:same"})
    worker = run.check_request(job, request)
    worker_generation.enter(*run.ensure_plan(job, request, worker), worker, request)
    simulate(job.root, simulation)


def large_report(root):
    make_simulated_job(root, "large", SHARDS, Simulation(gpus=GPUS, slowness={17: 4}))
    seconds = {
        command: median(
            gpushard(command, "--job", "large", cwd=root).seconds for _ in range(ROUNDS)
        )
        for command in ("status", "report")
    }
    print(f"`report` takes {seconds['report'] / seconds['status']:.2f} times as long as `status`")
    report(f"seconds for {SHARDS:,} shards on {GPUS} GPUs", seconds["report"], most=10)
    report("megabytes of that page", (root / "report.html").stat().st_size / 1e6, most=5)


def seconds_for_each_shard(root):
    def seconds(shards):
        flags = ("-i", "rows.txt", "--shards", shards, "--job", f"real-{shards}", "--restart")
        return median(gpushard("run", *flags, *WORKER, cwd=root).seconds for _ in range(ROUNDS))

    (root / "rows.txt").write_text("row\n" * 2200)
    return (seconds(2200) - seconds(200)) / 2000


def recording(root):
    shard_seconds = seconds_for_each_shard(root)
    job = Job.at(root / "real-200")
    receipt = generations.latest(job).results(job).receipts()[0]
    slot = Slot(0, "host", "CPU", launch=None)
    recorder = Recorder(["run"])
    began = time.process_time()
    with recorder.saving(job), recorder.computing([slot]):
        for _ in range(SHARDS):
            recorder.finished(slot, receipt, 1)
    recording_seconds = (time.process_time() - began) / SHARDS
    print(f"A shard costs {shard_seconds * 1e3:.2f} ms")
    print(f"Recording it costs {recording_seconds * 1e6:.1f} microseconds")
    report("recording, as a share of a shard's cost", recording_seconds / shard_seconds, most=0.02)


if __name__ == "__main__":
    with workspace() as folder:
        large_report(folder)
        recording(folder)
