"""Makes the several inputs of a conversion one set of tensors."""

from __future__ import annotations

from dltensor.formats.base import Contents
from dltensor.model.errors import CollisionError
from dltensor.model.info import Other


def merge(inputs: list[Contents]) -> Contents:
    """Return all the inputs' tensors together. Raise `CollisionError` if two have one name."""
    # Each part of a split GGUF opens them all, and a shell glob names every part.
    sets = {frozenset(c.files) if len(c.files) > 1 else at: c for at, c in enumerate(inputs)}
    if len(inputs := list(sets.values())) == 1:
        return inputs[0]
    merged, paths = Contents(), dict[str, str]()
    for contents in inputs:
        for name, entry in contents.entries.items():
            if name in paths:
                detail = f"it is in {paths[name]} too; convert one of them with --rename first"
                raise CollisionError(detail, contents.path, name)
            paths[name] = contents.path
            merged.add(entry)
        merged.absorb(contents)
        why = f"metadata of {contents.path} that an earlier input has too"
        merged.others += (
            Other(f"{path}@{key}" if path else key, why)
            for path, attributes in contents.groups.items()
            for key, attribute in attributes.items()
            if str(merged.groups[path][key].value) != str(attribute.value)
        )
    return merged
