"""A zip as a place, so that a zipped store is read like any other."""

from __future__ import annotations

from dltensor.files.filesystem import Folder, Place
from dltensor.files.source import Source
from dltensor.files.zip.directory import Member
from dltensor.files.zip.reader import ZipArchive
from dltensor.formats.builtin.zarr.nodes import DOCUMENTS
from dltensor.model import limits
from dltensor.model.errors import NotFoundError

_FREE_JSON_BYTES, _JSON_FOR_EACH_BYTE = 16 << 20, 16


class Members(Place):
    """A path is the zip's own, then a member's name. Of members with one name the last counts."""

    def __init__(self, archive: ZipArchive, path: str) -> None:
        self._archive, self._path = archive, path
        self._files: dict[str, Member] = {}
        self._folders: dict[str, set[str]] = {path: set()}
        for info in archive.members:
            steps = [step for step in info.filename.split("/") if step not in ("", ".")]
            limits.NESTING.check(len(steps) - limits.RANK.most)
            if steps and steps[0] != "__MACOSX":
                at = path
                for step in steps:
                    self._folders.setdefault(at, set()).add(step)
                    at = f"{at}/{step}"
                self._files[at] = info
        # Parsed JSON takes tens of times its size, and all of it is kept.
        documents = (info for at, info in self._files.items() if at.endswith(DOCUMENTS))
        most = _FREE_JSON_BYTES + _JSON_FOR_EACH_BYTE * archive.source.size
        limits.Limit("the size in bytes of its JSON", most).check(
            sum(d.file_size for d in documents)
        )
        self.any_deflated = any(info.compress_type for info in self._files.values())

    def top(self) -> Folder:
        """Past any folders that only wrap another, as when a store's folder was zipped."""
        path = self._path
        while len(names := self._folders[path] - {".DS_Store"}) == 1:
            if not self.is_folder(inner := f"{path}/{names.pop()}"):
                break
            path = inner
        return Folder(self, path)

    def open(self, path: str) -> Source:
        if path not in self._files:
            raise NotFoundError("no such file", path)
        return self._archive.open(self._files[path])

    def exists(self, path: str) -> bool:
        return path in self._files or path in self._folders

    def is_folder(self, path: str) -> bool:
        return path in self._folders

    def names(self, folder: str) -> list[str]:
        return sorted(self._folders[folder])
