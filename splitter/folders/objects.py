"""Read the shards of a plan for remote folders, by downloading each shard's objects ahead."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from gpushard.base import ChangedError, storage
from gpushard.base.remote import downloads, files, stores
from gpushard.base.remote.files import RemoteFile, RemoteFolder
from gpushard.base.remote.stores import Stamp
from gpushard.job import filelists
from gpushard.splitter.folders import indexes
from gpushard.splitter.folders.source import FilesSource


class ObjectSource(FilesSource):
    """The source for remote folders. A worker gets the paths of temporary copies."""

    def announce(self, index: int) -> None:
        downloads.announce(self._object(index, entry) for entry in self._entries(index))

    def release(self, index: int) -> None:
        storage.remove(self._shard_folder(index))

    def staged_bytes(self, index: int) -> int:
        return self.plan.shards[index].weight

    def name(self, index: int) -> str:
        return self._path(index).name

    def is_outdated(self) -> bool:
        try:
            self._compare_with_listing(allow_missing=False)
        except ChangedError:
            return True
        return False

    def check_listed_files(self) -> None:
        self._compare_with_listing(allow_missing=True)

    def check_untouched(self, index: int) -> None:
        if not stores.pins_reads(self._entry(index).url):
            stores.for_each(RemoteFile.check_unchanged, self._objects(index))

    def _may_have_new_files(self) -> bool:
        return True

    def _root(self, index: int) -> Path:
        # The copies keep the names of the folders above them, which a worker may look at.
        inner_path = self._entry(index).url.partition("://")[2].strip("/")
        return self._shard_folder(index) / inner_path

    def _original_path(self, path: Path) -> Path:
        _, *parts = path.relative_to(downloads.folder()).parts
        return Path(*parts)

    def _original_roots(self) -> list[Path]:
        return [Path(url.partition("://")[2].strip("/")) for url in self.plan.paths]

    def _local_paths(self, index: int) -> Iterator[Path]:
        root = self._root(index)

        def download(entry: filelists.Entry) -> Path:
            path = root / entry.path
            downloads.fetch(self._object(index, entry), path)
            for index_path, index_file in self._unlisted_indexes(index, entry):
                downloads.fetch(index_file, root / index_path)
            return path

        return stores.concurrently(download, self._entries(index))

    def _unlisted_indexes(
        self, index: int, entry: filelists.Entry
    ) -> Iterator[tuple[str, RemoteFile]]:
        """Yield the path and the object of each index of a file that --glob has left out."""
        folder = self._listed_folders.get(self.plan.shards[index].input)
        if not folder:
            return
        for path in indexes.index_names(entry.path):
            if path not in folder.objects:
                continue
            is_record = self._new_scan().matches(path.rpartition("/")[2], path)
            if not is_record:
                yield path, folder.file(path)

    def _contents(self, index: int) -> Iterator[bytes]:
        return stores.concurrently(downloads.read_bytes, self._objects(index))

    def _locate(self, index: int, paths: Sequence[Path], position: int) -> str:
        relative_path = paths[position].relative_to(self._root(index))
        return "/".join([self._entry(index).url, *relative_path.parts])

    def _shard_folder(self, index: int) -> Path:
        entry = self._entry(index)
        return downloads.folder() / storage.digest([str(self.job.plan_dir), entry.url, index])[:16]

    def _object(self, index: int, entry: filelists.Entry) -> RemoteFile:
        url = self._entry(index).url
        stamp = Stamp(entry.size, entry.version)
        return RemoteFile(f"{url}/{entry.path}" if entry.path else url, stamp)

    def _objects(self, index: int) -> list[RemoteFile]:
        return [self._object(index, entry) for entry in self._entries(index)]

    def _current_folders(self) -> Sequence[files.Folder]:
        return list(self._listed_folders.values())

    @cached_property
    def _listed_folders(self) -> dict[int, RemoteFolder]:
        """The input folders by their numbers. Each is listed only once, when it is first used."""
        entries = enumerate(self.plan.inputs)
        return {number: RemoteFolder(each.url) for number, each in entries if each.kind == "folder"}

    def _compare_with_listing(self, *, allow_missing: bool) -> None:
        """Raise ChangedError for a planned object that the folder now has in another version."""
        for index, shard in enumerate(self.plan.shards):
            if folder := self._listed_folders.get(shard.input):
                for entry in self._entries(index):
                    current = folder.objects.get(entry.path)
                    if current or not allow_missing:
                        self._object(index, entry).compare_with(current)
