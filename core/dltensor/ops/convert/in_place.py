"""Says what is lost for good when a conversion's output replaces one of its inputs."""

from __future__ import annotations

import os
from collections.abc import Iterator

from dltensor.formats import shards
from dltensor.model import urls
from dltensor.model.info import Change
from dltensor.model.units import abbreviate
from dltensor.ops.convert.plan import Plan

_UNSELECTED = "not selected, and lost with the input that the output replaces"


def losses_in_place(plan: Plan, written: list[str], removed: list[str]) -> Iterator[Change]:
    """Warn of what lies with an input and is not in the output. The lists are of paths."""
    if not plan.output.force:
        return
    # A symlink at the output is replaced, and what it points to stays.
    replaced = {_location(path, follow=False) for path in (*written, *removed)}
    read = {_location(path) for path in plan.source.files}
    for contents in plan.inputs:
        files = {_location(path) for path in contents.files}
        unread = [
            path
            for path in replaced
            if any(f.startswith((path + "/", path + os.sep)) for f in files)
        ]
        if files & replaced:
            unread += (
                path
                for path in removed
                if _location(path) not in read and not path.endswith(shards.SUFFIX)
            )
        elif not unread:
            continue
        names = [*contents.entries, *(other.name for other in contents.others)]
        wanted = plan.context.edits.selected(names)
        yield from (Change("dropped_entry", _UNSELECTED, n) for n in names if n not in wanted)
        if unread:
            message = f"the output replaces {abbreviate(unread)} too, and what was not read is lost"
            yield Change("compatibility", message)


def _location(path: str, follow: bool = True) -> str:
    """Return one spelling for all the ways to name a file. `follow` applies to its last step."""
    path = urls.shown(path).removeprefix("file://").rstrip("/")
    if urls.is_url(path):
        return path
    folder, name = os.path.split(path)
    return os.path.realpath(path) if follow else os.path.join(os.path.realpath(folder), name)
