"""A lock on an object store: a small file that is made only if it is absent.

Its holder keeps rewriting it. One that stays the same for long was left by a kill, and is taken.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterator

from dltensor.files.remote.stores import Store
from dltensor.model.errors import DltError, NotFoundError
from dltensor.threads import in_background

# Tests shorten this.
DEAD_AFTER_S = 20.0


@contextlib.contextmanager
def locked(store: Store, path: str) -> Iterator[None]:
    """Where the store cannot make a file only if it is absent, or refuses to, there is no lock."""
    fs, inner, released = store.fs, store.inner(path), threading.Event()

    def create() -> bool:
        try:
            fs.pipe_file(inner, os.urandom(8), mode="create")
        except FileExistsError:
            return False
        except Exception:
            return True
        return True

    def keep_alive() -> None:
        while not released.wait(DEAD_AFTER_S / 5):
            with contextlib.suppress(Exception):
                fs.pipe_file(inner, os.urandom(8))

    seen, since = None, time.monotonic()
    while not create() and time.monotonic() < since + DEAD_AFTER_S:
        with contextlib.suppress(NotFoundError):
            if (beat := store.call("read", path, lambda: fs.cat_file(inner))) != seen:
                seen, since = beat, time.monotonic()
        time.sleep(DEAD_AFTER_S / 50)
    beating = in_background(keep_alive)
    try:
        yield
    finally:
        released.set()
        beating.result()
        with contextlib.suppress(DltError):
            store.call("remove", path, lambda: fs.rm_file(inner))
