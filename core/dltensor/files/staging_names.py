"""The names of staging folders, and the removal of local ones that killed runs have left.

A staging folder is `.NAME.HOST-RANDOM.part`, where HOST stands for the machine that made it. Its
process holds a lock on the file `OWNER` inside it, because NFS forwards the lock of a file but not
that of a folder. Release 0.1.0 made `.NAME.RANDOM.part`, cut NAME at 50 characters, and locked the
folder itself. Neither form matches the other's pattern.
"""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import time
from contextlib import suppress

from dltensor.files import syscalls

# A sweep removes `OWNER` first, so while it exists the rest is intact. `PIN` marks a folder that
# holds data which is in use, or the only copy of an old output.
OWNER, PIN = ".owner", ".in-use"
SILENT_AFTER_S = 3600.0
_MOST_CHARACTERS = 50


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def hidden_name(output: str, ending: str) -> str:
    """Return a hidden name that belongs to this output alone, and is short enough for any disk."""
    rest = f"~{_digest(output)[:16]}" if len(output) > _MOST_CHARACTERS else ""
    return f".{output[:_MOST_CHARACTERS]}{rest}.{ending}"


def host_id() -> str:
    """Return an id for the running kernel, since machines may share a host name."""
    boot = ""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
        boot = file.read()
    return _digest(platform.node() + boot)[:8]


class StagingNames:
    """The names of one output's staging folders. All of them begin with `prefix`."""

    def __init__(self, output: str) -> None:
        self._output, self._host = output, host_id()
        self.prefix = f".{output[:_MOST_CHARACTERS]}"
        own, cut = re.escape(hidden_name(output, "")), re.escape(self.prefix)
        self.pattern = re.compile(rf"(?:{own}(?P<host>[0-9a-f]{{8}})-|{cut}\.)[0-9a-f]{{8}}\.part")

    def new(self) -> str:
        return hidden_name(self._output, f"{self._host}-{os.urandom(4).hex()}.part")

    def sweep(self, folder: str, pinned_too: bool) -> None:
        """Remove the staging folders in the local `folder` whose processes have died."""
        with suppress(OSError):
            for found in filter(None, map(self.pattern.fullmatch, os.listdir(folder))):
                # A name that was cut with no digest may be another output's.
                is_ours = bool(found["host"]) or len(self._output) < _MOST_CHARACTERS
                with suppress(OSError):
                    self._remove_if_dead(folder, found, pinned_too and is_ours)

    def _remove_if_dead(self, folder: str, found: re.Match[str], pinned_too: bool) -> None:
        path, doomed = os.path.join(folder, found[0]), os.path.join(folder, self.new())

        def is_pinned() -> bool:
            return not pinned_too and os.path.exists(os.path.join(path, PIN))

        # Another machine's lock may be invisible here, as on NFS mounted with `nolock`.
        is_foreign = found["host"] != self._host
        if os.path.islink(path) or is_pinned() or (is_foreign and not _is_silent(path)):
            return
        with syscalls.locked(os.path.join(path, OWNER) if found["host"] else path) as is_dead:
            if not is_dead or is_pinned():  # its writer may have pinned it just before it died
                return
            os.rename(path, doomed)  # a writer that lives after all then fails, and leaves no holes
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(doomed, OWNER))
        shutil.rmtree(doomed, ignore_errors=True)


def _is_silent(path: str) -> bool:
    """Return whether nothing under `path` has been written for `SILENT_AFTER_S`."""
    since = time.time() - SILENT_AFTER_S
    return all(
        os.lstat(os.path.join(folder, name)).st_mtime < since
        for folder, _, files in os.walk(path)
        for name in (".", *files)
    )
