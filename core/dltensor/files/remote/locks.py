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
from dltensor.model.errors import DltError, ExistsError, NotFoundError
from dltensor.threads import in_background

# Tests shorten this.
DEAD_AFTER_S = 20.0


@contextlib.contextmanager
def kept_alive(store: Store, path: str, every_s: float) -> Iterator[None]:
    """Keep rewriting a file, to show that this process lives."""
    released = threading.Event()

    def beat() -> None:
        while not released.wait(every_s):
            with contextlib.suppress(Exception):
                store.put_small(path, os.urandom(8))

    beating = in_background(beat)
    try:
        yield
    finally:
        released.set()
        beating.result()


@contextlib.contextmanager
def locked(store: Store, path: str) -> Iterator[None]:
    """Where the store cannot make a file only if it is absent, or refuses to, there is no lock."""
    fs, inner, ours = store.fs, store.inner(path), os.urandom(8)

    def create() -> bool:
        try:
            store.call("create", path, lambda: fs.pipe_file(inner, ours, mode="create"))
        except DltError as refusal:
            return not isinstance(refusal, ExistsError)
        return True

    seen, since = None, time.monotonic()
    # It is ours already if only the reply to an earlier attempt was lost.
    while seen != ours and not create() and time.monotonic() < since + DEAD_AFTER_S:
        with contextlib.suppress(NotFoundError):
            if (beat := store.call("read", path, lambda: fs.cat_file(inner))) != seen:
                seen, since = beat, time.monotonic()
        time.sleep(DEAD_AFTER_S / 50)
    try:
        with kept_alive(store, path, DEAD_AFTER_S / 5):
            yield
    finally:
        with contextlib.suppress(DltError):
            store.remove(path)
