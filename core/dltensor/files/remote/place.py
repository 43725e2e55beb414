"""What every remote service shares: retries, and one budget of memory for all its open files."""

from __future__ import annotations

import random
import time
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from dltensor.files.places import Place
from dltensor.files.remote.ranges import Blocks, RemoteFile, RemoteSource
from dltensor.files.source import Source
from dltensor.model.errors import IoError
from dltensor.threads import run_together

Result = TypeVar("Result")

# The waits between attempts. Tests shorten them.
BACKOFF_S = (0.2, 0.5, 1.0, 2.0, 4.0)
AT_ONCE = 8


class PassingError(Exception):
    """A fault that another attempt may not meet. Its text is fit to show."""


def retried(attempt: Callable[[], Result], doing: str, path: str) -> Result:
    for wait in (*BACKOFF_S, None):
        try:
            return attempt()
        except PassingError as fault:
            if wait is None:
                detail = f"cannot {doing}: {fault}, in each of {len(BACKOFF_S) + 1} attempts"
                raise IoError(detail, path) from None
            time.sleep(wait * random.uniform(0.5, 1))
    raise AssertionError


class RemotePlace(Place):
    def __init__(self) -> None:
        self._blocks = Blocks()

    @abstractmethod
    def reach(self, path: str) -> RemoteFile:
        """Raises NotFoundError if there is no such file."""

    def open(self, path: str) -> Source:
        return RemoteSource(self.reach(path), self._blocks)

    def absent(self, paths: list[str]) -> list[str]:
        found = run_together([partial(self.exists, path) for path in paths], AT_ONCE)
        return [path for path, is_there in zip(paths, found, strict=True) if not is_there]

    def close(self) -> None:
        """Give up the connections."""
