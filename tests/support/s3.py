"""A real S3 server on loopback (SeaweedFS), and a proxy that delays, counts and stalls requests."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from support.places import ROOT

WEED = shutil.which("weed") or shutil.which(ROOT / "build/seaweedfs/bin/weed")
KEY, SECRET = "dummy-key", "dummy-secret-of-the-tests"
READER_KEY = "dummy-reader"
_SERVICES = ("master", "volume", "filer", "s3")


def free_ports(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def client_environment(endpoint):
    """The variables that keep an S3 client on loopback, with dummy keys and no look-ups."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",  # s3fs retries too, and a test need not wait for both.
    }


class Server:
    """`KEY` may do everything, and `READER_KEY` may only read and list."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)
        ports = iter(free_ports(2 * len(_SERVICES)))
        self._ports = {name: (next(ports), next(ports)) for name in _SERVICES}
        self.port = self._ports["s3"][0]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        rights = {KEY: ["Admin", "Read", "List", "Write"], READER_KEY: ["Read", "List"]}
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": may}
            for key, may in rights.items()
        ]
        (self._folder / "s3.json").write_text(json.dumps({"identities": identities}))

    def start(self):
        words = [WEED, "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=."]
        words += ["-s3.ip.bind=127.0.0.1", "-s3.config=s3.json", "-s3.port.iceberg=0"]
        words += ["-master.telemetry=false", "-master.peers=none", "-volume.preStopSeconds=0"]
        words += ["-volume.max=1000", "-master.volumeSizeLimitMB=1000", "-volume.minFreeSpace=0"]
        words += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
        for name, (port, grpc_port) in self._ports.items():
            words += [f"-{name}.port={port}", f"-{name}.port.grpc={grpc_port}"]
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                words, cwd=self._folder, stdout=log, stderr=log, env={"HOME": str(self._folder)}
            )
        self._wait_until_it_stores()
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()

    def client(self):
        import s3fs

        return s3fs.S3FileSystem(
            key=KEY,
            secret=SECRET,
            endpoint_url=self.endpoint,
            client_kwargs={"region_name": "us-east-1"},
            use_listings_cache=False,
            skip_instance_cache=True,
        )

    def _wait_until_it_stores(self):
        deadline = time.monotonic() + 120
        while True:
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
                client = self.client()
                client.makedirs("ready", exist_ok=True)
                # A new server accepts one write, and then warms up for about 15 seconds. During
                # that time a single write waits, but concurrent writes fail.
                for name in ("first", "second"):
                    client.pipe(f"ready/{name}", os.urandom(4096))
                return
            except OSError:
                has_failed = self._process.poll() is not None or time.monotonic() > deadline
                assert not has_failed, (self._folder / "log").read_text()[-3000:]
                time.sleep(0.1)


class Bucket:
    """A new folder in a server's bucket. As a string, it is the folder's URL."""

    def __init__(self, server):
        self.server = server
        self.client = server.client()
        self._url = f"s3://ready/{uuid.uuid4().hex[:8]}"

    def __str__(self):
        return self._url

    def put(self, name, content):
        self.client.pipe(
            f"{self}/{name}", content.encode() if isinstance(content, str) else content
        )
        return f"{self}/{name}"

    def upload(self, path):
        """Upload a file or folder of the current directory under the same name."""
        files = [file for file in (Path(path), *Path(path).rglob("*")) if file.is_file()]
        self.client.pipe({f"{self}/{file}": file.read_bytes() for file in files})
        return f"{self}/{path}"

    def get(self, name):
        return self.client.cat_file(f"{self}/{name}")

    def tree(self, folder=""):
        """The content of each object in a folder, by its path within that folder."""
        prefix = f"{self}/{folder}".removeprefix("s3://").rstrip("/") + "/"
        names = [name for name in self.client.find(prefix) if name.startswith(prefix)]
        return {name.removeprefix(prefix): self.client.cat_file(name) for name in names}


class Proxy:
    """Passes TCP on to a server on loopback, and adds `delay` seconds to each request.

    `fetched` counts the bytes of the responses, and `sent` those of the requests. Once `sent`
    exceeds `stall_after`, requests are held back and `is_stalled` is set.
    """

    def __init__(self, port, delay=0.0):
        self.delay = delay
        self.fetched = self.sent = self.requests = 0
        self.stall_after = float("inf")
        self.is_stalled = threading.Event()
        self._port = port
        self._lock = threading.Lock()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._connect, args=(client,), daemon=True).start()

    def _connect(self, client):
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._port)) as server,
        ):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(
                target=self._pass_responses, args=(server, client), daemon=True
            ).start()
            self._pass_requests(client, server)
            server.shutdown(socket.SHUT_RDWR)

    def _pass_requests(self, client, server):
        while data := client.recv(1 << 20):
            is_new_request = data.startswith((b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE "))
            with self._lock:
                self.sent += len(data)
                self.requests += is_new_request
            if self.sent > self.stall_after:
                self.is_stalled.set()
                continue
            if is_new_request:
                time.sleep(self.delay)
            server.sendall(data)

    def _pass_responses(self, server, client):
        with suppress(OSError):
            while data := server.recv(1 << 20):
                with self._lock:
                    self.fetched += len(data)
                client.sendall(data)
        with suppress(OSError):
            client.shutdown(socket.SHUT_RDWR)
