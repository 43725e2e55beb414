"""The inputs of a conversion, opened as one set of tensors."""

from __future__ import annotations

from contextlib import ExitStack
from typing import NamedTuple

from dltensor.formats.base import Contents, ReadOptions
from dltensor.formats.open import open_contents
from dltensor.model import urls
from dltensor.model.errors import CollisionError, UsageError
from dltensor.model.info import Other


class Inputs(NamedTuple):
    paths: list[str]
    reading: ReadOptions

    def open(self, resources: ExitStack) -> Contents:
        opened = [(urls.shown(p), open_contents(p, self.reading, resources)) for p in self.paths]
        how = self.reading
        is_for_text = (how.delimiter, how.decimal, how.header) != (None, None, None)
        if is_for_text and all(contents.format != "csv" for _, contents in opened):
            raise UsageError(
                "--delimiter, --decimal and --header say how to read text, and no input is text; "
                "text is written with commas, or as --to tsv or --to txt"
            )
        # Each part of a split GGUF opens them all, and a shell glob names every part.
        sets = {
            frozenset(c.files) if len(c.files) > 1 else at: (p, c)
            for at, (p, c) in enumerate(opened)
        }
        opened = list(sets.values())
        return opened[0][1] if len(opened) == 1 else _merged(opened)


def _merged(opened: list[tuple[str, Contents]]) -> Contents:
    merged, homes = Contents(), dict[str, str]()
    for path, contents in opened:
        for name, entry in contents.entries.items():
            if name in homes:
                detail = f"it is in {homes[name]} too; convert one of them with --rename first"
                raise CollisionError(detail, path, name)
            homes[name] = path
            merged.add(entry)
        merged.absorb(contents)
    kept = merged.flat_metadata()
    merged.others += (
        Other(key, f"metadata of {path} that an earlier input has too")
        for path, contents in opened
        for key, value in contents.flat_metadata().items()
        if str(kept.get(key)) != str(value)
    )
    return merged
