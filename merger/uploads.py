"""Put an output at a URL, and recognise the objects that a job has put there.

A store cannot rename a folder. So all of a folder's objects are uploaded before any is committed,
and the object that marks the folder as complete is removed first and committed last.
"""

import io
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import xxhash

from gpushard.base import UsageError, console, processes, storage
from gpushard.base.remote import files, stores, urls, writing
from gpushard.base.remote.files import RemoteFile
from gpushard.base.remote.stores import Stamp
from gpushard.base.remote.writing import Upload
from gpushard.base.storage import SUCCESS
from gpushard.job import Job, filelists, plan as plans

#: The files without which a folder is no saved dataset, Zarr or N5 array.
_FORMAT_MARKERS = ("state.json", "zarr.json", ".zarray", ".zattrs", "attributes.json")
#: In a folder with more files than this, each file appears as soon as it has been uploaded.
_MAX_UNCOMMITTED = 10_000
#: The size and checksum of each file of an output, by the file's path within the output. The path
#: of an output that is one file is "".
Files = Mapping[str, Sequence[object]]


@dataclass(frozen=True)
class UploadRecord:
    """A job's record of one remote output. It is saved before the upload, and again after it."""

    path: str
    #: A digest of what the output was made from. See `contents.digest`.
    content: str
    files: Files
    #: The version of each object. It is empty until the upload is complete.
    versions: Mapping[str, str]


def check_location(job: Job | None, inputs: Sequence[str], output: str, *, folder: bool) -> None:
    """Reject a URL that is or holds an input, or that cannot be an output of this kind."""
    url = output.rstrip("/")
    if "/" not in url.partition("://")[2]:
        raise UsageError(f"The output {output} is a whole bucket. Name a file or folder within it.")
    if not files.stays_inside(url.partition("://")[2].removeprefix("/")):
        raise UsageError(f"The output {output} has //, . or .. in its path. Leave that out.")
    listed_files: Iterable[str] = ()
    if job and storage.exists(job.plan) and any(urls.is_within(url, name) for name in inputs):
        listed_files = filelists.paths(job, plans.load(job))
    for names in (inputs, listed_files):
        for name in names:
            if urls.is_within(name, url):
                raise UsageError(
                    f"The output {output} is or holds the input {name}. Choose another output with "
                    "-o."
                )
    found = stores.look_up(url)
    if found is None:
        stores.check_bucket(url)
    elif folder and isinstance(found, Stamp):
        raise UsageError(f"The results are separate files, but the output {url} is not a folder.")
    elif not folder and not isinstance(found, Stamp):
        raise UsageError(f"The output {output} is a folder. Name a file.")


def check_writable(output: str, *, folder: bool) -> None:
    """Raise an error if the storage would refuse the output. The test leaves no object behind."""
    separator = "/" if folder else ""
    probe_url = f"{output.rstrip('/')}{separator}{storage.TEMPORARY}{processes.unique()}"
    try:
        Upload(probe_url, io.BytesIO(b"\n"), 1).discard()
    except UsageError as error:
        raise UsageError(str(error).replace(probe_url, output)) from None


class RemoteTarget:
    """An output at a URL. It implements `targets.OutputTarget`."""

    def __init__(self, job: Job, output: str) -> None:
        self._job = job
        self._url = output.rstrip("/")
        self.name = self._url.rpartition("/")[2]

    def __str__(self) -> str:
        return self._url

    def recorded_digests(self) -> set[str]:
        return self._digests_of(self._existing())

    def check_replaceable(self, *, force: bool) -> set[str]:
        existing = self._existing()
        if not force and not self._are_ours(existing):
            raise self._foreign_error()
        return self._digests_of(existing)

    def drafting(self) -> AbstractContextManager[Path]:
        storage.sweep(self._job.root)
        return storage.drafting(self._job.root)

    def publish(
        self,
        draft: Path,
        record: tuple[int, str, str],
        *,
        force: bool,
        is_complete: bool,
        has_workers_files: bool,
        check_current: Callable[[], None],
    ) -> None:
        # A worker's file may have any name, so it says nothing about the rest of the folder.
        has_marker = not has_workers_files and any(
            (draft / name).exists() for name in _FORMAT_MARKERS
        )
        if draft.is_dir() and is_complete and not has_marker:
            (draft / SUCCESS).touch()
        local_files = {_name_within(draft, file): file for file in storage.files_under(draft)}
        _, _, digest = record
        measures = {name: storage.measure(file) for name, file in local_files.items()}
        upload_record = UploadRecord(self._url, digest, measures, versions={})
        record_path = self._save(upload_record)
        console.info(f"Uploading to {self._url}.")
        with writing.discarding_on_failure() as all_uploads:
            uploads: dict[str, Upload] = {}

            def upload(name: str) -> None:
                uploads[name] = Upload.of(local_files[name], self._url_of(name))
                all_uploads.append(uploads[name])

            def commit(name: str) -> None:
                if name in uploads:
                    uploads[name].commit()
                    all_uploads.remove(uploads[name])
                else:
                    writing.put(local_files[name], self._url_of(name))

            if len(local_files) <= _MAX_UNCOMMITTED:
                stores.for_each(upload, local_files)
            check_current()
            self._make_room(force=force)
            for names in _commit_stages(local_files):
                stores.for_each(commit, names)
        versions = {name: stamp.version for name, stamp in self._existing().items()}
        versions = {name: versions.get(name, "") for name in local_files}
        storage.replace_json(record_path, asdict(replace(upload_record, versions=versions)))

    def _make_room(self, *, force: bool) -> None:
        """Remove the objects of an earlier output. Keep someone else's folder under a new name."""
        existing = self._existing()
        are_ours = self._are_ours(existing)
        if not are_ours and not force:
            raise self._foreign_error()
        stages = _commit_stages([name for name in existing if name])
        if are_ours:
            for names in reversed(stages):
                stores.for_each(lambda name: writing.delete(self._url_of(name)), names)
        elif any(stages):
            old_url = f"{self._url}.old-{secrets.token_hex(3)}"
            for names in reversed(stages):
                stores.for_each(
                    lambda name: writing.move(self._url_of(name), f"{old_url}/{name}"), names
                )
            console.notice(f"The folder that was at {self._url} is now {old_url}.")

    def _existing(self) -> dict[str, Stamp]:
        """Return the objects that are at the URL now, by their paths within the output."""
        found = stores.look_up(self._url)
        if isinstance(found, Stamp):
            return {"": found}
        return stores.list_objects(self._url) if found else {}

    def _records(self) -> list[UploadRecord]:
        records = storage.read_each(self._job.outputs, UploadRecord)
        return [record for record in records if record.path == self._url]

    def _digests_of(self, existing: Mapping[str, Stamp]) -> set[str]:
        versions = {name: stamp.version for name, stamp in existing.items()}
        return {record.content for record in self._records() if record.versions == versions != {}}

    def _are_ours(self, existing: Mapping[str, Stamp]) -> bool:
        """Return whether the job uploaded all of these objects, even in an interrupted merge."""
        records = self._records()

        def is_ours(name: str) -> bool:
            stamp = existing[name]
            if any(record.versions.get(name) == stamp.version for record in records):
                return True
            measures = [record.files[name] for record in records if name in record.files]
            checksums = [checksum for size, checksum in measures if size == stamp.size]
            return bool(checksums) and _checksum(RemoteFile(self._url_of(name), stamp)) in checksums

        return all(stores.concurrently(is_ours, existing))

    def _save(self, record: UploadRecord) -> Path:
        self._job.outputs.mkdir(exist_ok=True)
        path = self._job.output(storage.digest([record.path, record.content, record.files]))
        if not storage.exists(path):
            storage.replace_json(path, asdict(record))
        return path

    def _url_of(self, name: str) -> str:
        return f"{self._url}/{name}" if name else self._url

    def _foreign_error(self) -> UsageError:
        return UsageError(
            f"{self._url} exists. Either this job did not write it, or it has been changed since. "
            "Replace it with --force, or choose another name."
        )


def _commit_stages(names: Collection[str]) -> list[list[str]]:
    """Group an output's files in the order of their commits. The markers come last."""
    return [
        [name for name in names if name != SUCCESS and name not in _FORMAT_MARKERS],
        [name for name in names if name in _FORMAT_MARKERS],
        [name for name in names if name == SUCCESS],
    ]


def _name_within(draft: Path, file: Path) -> str:
    return "" if file == draft else str(file.relative_to(draft))


def _checksum(file: RemoteFile) -> str:
    """Return the checksum that `storage.measure` gives for a file with this object's bytes."""
    hasher = xxhash.xxh3_128()
    with files.open_whole(file) as stream:
        while chunk := stream.read(storage.CHUNK):
            hasher.update(chunk)
    return hasher.hexdigest()
