"""A `.keras` archive: a zip of `model.weights.h5`, `config.json`, `metadata.json` and assets."""

from __future__ import annotations

import re
from contextlib import ExitStack

from dltensor.files.output import temporary_file
from dltensor.files.source import Source
from dltensor.files.windows import steps_of
from dltensor.files.zip.reader import ZipArchive
from dltensor.formats.base import Contents, check_nesting, parse_json
from dltensor.model import limits
from dltensor.model.errors import UnknownFormatError
from dltensor.model.info import Other

_WEIGHTS = re.compile(r"(?!__MACOSX/)(.*/)?model\.weights(?:_\d+)?\.h5", re.DOTALL)
_METADATA_BYTES = limits.Limit("the size in bytes of metadata.json", 1 << 20)


def open_weights(
    archive: ZipArchive, contents: Contents, resources: ExitStack
) -> list[tuple[str, Source]]:
    """Each HDF5 member, with a prefix for its names. The other members go into `contents`.

    The prefix is empty unless several folders hold weights, as for a model made of models.
    """
    found = []
    for info in archive.members:
        if match := _WEIGHTS.fullmatch(info.filename):
            found.append((match[1] or "", _seekable(archive.open(info), resources)))
        elif info.filename in ("config.json", "metadata.json"):
            _keep_document(contents, info.filename, archive.open(info))
        else:
            archive.locate(info)  # which tells a damaged name from a file of another kind
            contents.others.append(Other(info.filename, "file"))
    if not found:
        raise UnknownFormatError("not a Keras archive: this zip holds no model.weights.h5")
    several = len({folder for folder, _ in found}) > 1
    return [(folder if several else "", source) for folder, source in found]


def _seekable(member: Source, resources: ExitStack) -> Source:
    """Keras stores its weights, but a zip made again may deflate them, and HDF5 jumps about."""
    if not member.sequential:
        return member
    file, offset = resources.enter_context(temporary_file(None, member.size)), 0
    for piece in steps_of(member):
        file.write_at(offset, piece)
        offset += len(piece)
    file.name = member.name
    return file


def _keep_document(contents: Contents, name: str, member: Source) -> None:
    # Parsed JSON takes tens of times its size. Keras's own metadata is one line.
    (limits.HEADER_BYTES if name == "config.json" else _METADATA_BYTES).check(member.size)
    text = member.read(0, member.size)
    member.verify()
    if name == "config.json":  # as text, like the `model_config` of the older layout
        contents.metadata["config"] = text.decode(errors="replace")
    elif isinstance(document := parse_json(text, name), dict):
        check_nesting(document)
        contents.metadata |= document
