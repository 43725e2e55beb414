"""Output that is several files: nothing of it takes its final name until all of it is written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from dltensor.files.output import DiskFile


class Draft(ABC):
    """Files being written, by names relative to the output. Threads may write different ones.

    A name may have several steps, joined by `/`. Writing a name again replaces it.
    """

    @abstractmethod
    def file(self, name: str) -> AbstractContextManager[DiskFile]:
        """A file to write by position. It is part of the draft once the block has ended well."""

    def put(self, name: str, data: bytes | memoryview) -> None:
        with self.file(name) as file:
            file.write_at(0, data)
