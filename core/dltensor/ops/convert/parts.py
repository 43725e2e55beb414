"""Divides a conversion into parts that are published together: one for each model of a pipeline."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from dltensor.files.atomic import FileSet
from dltensor.files.filesystem import Folder
from dltensor.files.resolve import resolve
from dltensor.formats.base import Contents
from dltensor.formats.model_folder import names_in, usual_stem, weights_in
from dltensor.formats.side_files import PIPELINE_INDEX, subfolders_in
from dltensor.model import shared_names, urls
from dltensor.model.errors import NotFoundError, UnknownFormatError, located
from dltensor.model.info import Change
from dltensor.ops.convert.destination import Destination
from dltensor.ops.convert.plan import Plan, Request


class Part(NamedTuple):
    """One plan of a conversion. `origin` is the input whose side files go with its tensors.

    `subfolder` is empty, or in a diffusers pipeline a name with a slash, such as `unet/`.
    """

    request: Request
    plan: Plan
    origin: Contents
    subfolder: str = ""

    @property
    def files(self) -> FileSet | None:
        """The files that it writes into a folder. None for a lone file or a store."""
        to = self.plan.output
        files = self.plan.layout.set or (FileSet([], to.name) if to.is_model else None)
        return files and files._replace(subfolder=self.subfolder)

    def named(self, changes: Iterable[Change]) -> Iterable[Change]:
        """Put the subfolder before each tensor's name, since two parts may share names."""
        if not self.subfolder:
            return changes
        return (c if c.name is None else replace(c, name=self.subfolder + c.name) for c in changes)


def inputs_by_part(
    paths: tuple[str, ...], to: Destination, resources: ExitStack
) -> dict[str, tuple[str, ...]]:
    """Return the inputs of each part, by its subfolder. The first input says what parts exist."""
    subfolders = []
    if to.is_model and paths and not paths[0].startswith(shared_names.SCHEME):
        fs, path = resolve(paths[0], resources)
        with located(path):
            subfolders = list(_models_in(Folder(fs, path))) if fs.is_folder(path) else []
    parts = {each: tuple(f"{path.rstrip('/')}/{each}" for path in paths) for each in subfolders}
    return parts or {"": paths}


def _models_in(pipeline: Folder) -> Iterator[str]:
    for name in subfolders_in(pipeline, PIPELINE_INDEX):
        if part := pipeline.child(f"{name}/"):
            try:
                with located(part.path):
                    weights_in(part, names_in(part))
            except (NotFoundError, UnknownFormatError):  # a tokenizer or a scheduler
                continue
            yield f"{name}/"


def weights_destination(to: Destination, origin: Contents, subfolder: str = "") -> Destination:
    """Return where a part's weights go. In a model folder, their library decides the name."""
    if not to.is_model:
        return to
    stem = usual_stem(os.path.basename(urls.shown(origin.files[0])) if origin.files else "")
    name = stem + to.format.usual_suffix
    return to._replace(path=f"{to.path.rpartition('/')[0]}/{subfolder}{name}")
