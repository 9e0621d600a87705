"""How busy a simulated card stays when its data are in a distant object store.

SeaweedFS serves the data on loopback, behind a proxy that adds 50 ms to each request and counts the
bytes. The same JPEGs are stored as a Parquet file, as tars and as single objects. The card is that
of busy_card.py, and so are the decoding and the definition of the busy share. The server and the
proxy share the cores with the job.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from busy_card import PIPELINES, busy_shares, make_photos, proportional_kilobytes
from common import GPUSHARD, confirm, measure, report, workspace
from support import s3

from gpushard.base import processes

IMAGES, IMAGES_A_TAR, IMAGES_A_ROW_GROUP = 4000, 1000, 100
DELAY_SECONDS = 0.05
#: For each layout: the input, its flags, and the function that decodes a record.
LAYOUTS = {
    "Parquet": ("photos.parquet", ["--columns", "jpg"], "decode_sample"),
    "tars": ("tars/*.tar", ["--format", "webdataset"], "decode_sample"),
    "small objects": ("photos", [], "read_without_decoding"),
}
#: Decoding, the S3 client and the server need more than two cores for 333 objects a second. So this
#: layout measures the cores rather than the latency, and has no target.
CPU_BOUND_LAYOUT = ("photos", [], "decode")


def make_data(folder, count):
    folder.mkdir()
    paths = sorted(make_photos(folder / "photos", count).iterdir())
    schema = pa.schema({"jpg": pa.binary()})
    with pq.ParquetWriter(folder / "photos.parquet", schema) as writer:
        for start in range(0, count, IMAGES_A_ROW_GROUP):
            images = [path.read_bytes() for path in paths[start : start + IMAGES_A_ROW_GROUP]]
            writer.write_table(pa.table({"jpg": images}, schema))
    (folder / "tars").mkdir()
    for start in range(0, count, IMAGES_A_TAR):
        with tarfile.open(folder / f"tars/{start:06}.tar", "w") as tar:
            for path in paths[start : start + IMAGES_A_TAR]:
                member = tarfile.TarInfo(path.name)
                member.size = path.stat().st_size
                tar.addfile(member, io.BytesIO(path.read_bytes()))
    return folder


def stored_bytes(folder, name):
    matches = list(folder.glob(name))
    files = [file for match in matches for file in (match, *match.glob("*")) if file.is_file()]
    return sum(file.stat().st_size for file in files)


def command(place, name, flags, preparer):
    functions = ["--prepare", f"{PIPELINES}:{preparer}", "--python", f"{PIPELINES}:card"]
    return [*GPUSHARD, "run", "-i", f"{place}/{name}", *flags, "-o", "scores.parquet", *functions]


def peak_megabytes(words, folder, variables):
    """The peak of the proportional set size, summed over the run and all of its processes."""
    others = set(processes.descendants())
    peak = 0
    with subprocess.Popen(
        words, cwd=folder, env=os.environ | variables, stderr=subprocess.DEVNULL
    ) as run:
        while run.poll() is None:
            ours = set(processes.descendants()) - others
            peak = max(peak, sum(map(proportional_kilobytes, ours)))
            time.sleep(0.5)
    assert run.returncode == 0
    return peak * 1024 / 1e6


def upload(server, folder):
    bucket = s3.Bucket(server)
    bucket.client.put(f"{folder}/", f"{bucket}/", recursive=True, batch_size=8)
    return bucket


def run_remotely(folder, bucket, layout):
    with closing(s3.Proxy(bucket.server.port, DELAY_SECONDS)) as proxy:
        variables = {"CUDA_VISIBLE_DEVICES": "0"} | s3.client_environment(proxy.endpoint)
        return measure(*command(bucket, *layout), cwd=folder, env=variables), proxy


def compare(root, data, bucket, layout):
    one_card = {"CUDA_VISIBLE_DEVICES": "0"}
    local, remote = Path(tempfile.mkdtemp(dir=root)), Path(tempfile.mkdtemp(dir=root))
    local_cost = measure(*command(data, *LAYOUTS[layout]), cwd=local, env=one_card)
    remote_cost, proxy = run_remotely(remote, bucket, LAYOUTS[layout])
    (local_share,), (remote_share,) = busy_shares(local), busy_shares(remote)
    print(
        f"{layout}: {remote_cost.seconds:.1f} s with {proxy.requests:,} requests; from a disk, "
        f"{local_cost.seconds:.1f} s with the card {local_share:.1%} busy"
    )
    outputs = [pq.read_table(folder / "scores.parquet") for folder in (local, remote)]
    confirm(f"{layout}: the scores are those of a local run", outputs[0].equals(outputs[1]))
    report(f"{layout}: the card's busy share", remote_share, least=0.9)
    ratio = proxy.fetched / stored_bytes(data, LAYOUTS[layout][0])
    report(f"{layout}: bytes fetched, times the bytes stored", ratio, most=1.1)


def compare_memory(root, buckets, layout):
    with closing(s3.Proxy(buckets[0].server.port, DELAY_SECONDS)) as proxy:
        variables = {"CUDA_VISIBLE_DEVICES": "0"} | s3.client_environment(proxy.endpoint)
        small, large = (
            peak_megabytes(command(bucket, *LAYOUTS[layout]), tempfile.mkdtemp(dir=root), variables)
            for bucket in buckets
        )
    what = f"{layout}: memory at ten times the data, times the original {small:.0f} MB"
    report(what, large / small, most=1.2)


def main(root, server):
    data = make_data(root / "data", IMAGES)
    bucket = upload(server, data)
    for layout in LAYOUTS:
        compare(root, data, bucket, layout)
    folder = Path(tempfile.mkdtemp(dir=root))
    run_remotely(folder, bucket, CPU_BOUND_LAYOUT)
    print(f"small objects that are decoded too: the card is {busy_shares(folder)[0]:.1%} busy")
    large_bucket = upload(server, make_data(root / "large", 10 * IMAGES))
    for layout in LAYOUTS:
        compare_memory(root, (bucket, large_bucket), layout)


if __name__ == "__main__":
    if not s3.WEED:
        sys.exit("SeaweedFS is not installed (see docs/development.md).")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with workspace() as folder:
        server = s3.Server(folder / "server").start()
        try:
            main(folder, server)
        finally:
            server.kill()
