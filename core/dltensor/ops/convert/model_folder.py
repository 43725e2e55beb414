"""Plans and writes the side files of a model folder: its config, tokenizer, licence and code."""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress
from typing import TypeAlias

from dltensor.files.atomic import Staging
from dltensor.files.filesystem import LOCAL, Folder
from dltensor.files.source import MemorySource, Source, steps_of
from dltensor.formats.base import Contents
from dltensor.formats.model_folder import ADAPTER_STEM
from dltensor.formats.side_files import ADAPTER_CONFIG, CONFIG, side_files_in
from dltensor.model.errors import DamagedError, located
from dltensor.model.info import Change
from dltensor.model.units import abbreviate
from dltensor.ops.convert.destination import Destination
from dltensor.ops.convert.model_config import QUANTIZATION_FILES, Config, Weights, quantization_in
from dltensor.ops.convert.parts import Part
from dltensor.transforms.decode import read_config

# A file's new bytes, or the folder and name of the file to copy.
Content: TypeAlias = bytes | tuple[Folder, str]


class SideFiles:
    """The files to write beside the weights in `out`, by relative path, and the warnings.

    A file that is in `out` already stays, except that `--force` lets a false config be mended.
    """

    def __init__(self, to: Destination, parts: list[Part], out: Folder) -> None:
        self._to, self._out = to, out
        self._contents: dict[str, Content] = {}
        self._differing: list[str] = []
        self.added: list[str] = []
        self.replacing: list[str] = []
        self.changes: list[Change] = []
        for part in parts:
            self._plan_part(part)
        if to.side_files and parts[0].subfolder:
            self._plan_pipeline(parts)
        if self._differing:
            self._warn(f"kept the old {abbreviate(self._differing)}, though the input's is another")

    def write(self, staging: Staging, verify: bool) -> None:
        for name, content in self._contents.items():
            with _opened(content) as source, staging.file(name) as file:
                for step in steps_of(source):
                    file.append(step)
                source.check_unchanged()
            if verify and not _is_same(content, (staging.folder, staging.prefix + name)):
                detail = "verification failed, so nothing was written: the copy differs"
                raise DamagedError(detail, self._out.path_of(name))

    def _warn(self, message: str) -> None:
        self.changes.append(Change("compatibility", message))

    def _plan_pipeline(self, parts: list[Part]) -> None:
        """Plan the files of a pipeline that are in none of its models' folders."""
        first = _folder_of(parts[0].origin)[0]
        assert first
        pipeline = Folder(first.fs, first.path.rstrip("/").removesuffix(parts[0].subfolder[:-1]))
        for name in self._find(pipeline, True, [pipeline.path_of(p.subfolder) for p in parts]):
            self._add(name, (pipeline, name))

    def _find(self, folder: Folder, is_named: bool, skipped: Collection[str]) -> list[str]:
        with located(folder.path):
            found = side_files_in(folder, is_named, [*skipped, self._out.path])
        if found.unknown:
            paths = abbreviate([folder.path_of(name) for name in found.unknown])
            self._warn(f"left out other tensor files; copy them if the model needs them: {paths}")
        return found.side_files

    def _plan_part(self, part: Part) -> None:
        weights, to = Weights(part), part.plan.output
        folder, is_named = _folder_of(part.origin) if to.is_model else (None, False)
        names = self._find(folder, is_named, part.origin.files) if folder and to.side_files else []
        is_adapter = to.name.startswith(ADAPTER_STEM)
        # Beside a whole model, an adapter's config sends loaders looking for the adapter.
        unwanted = {*([] if is_adapter else [ADAPTER_CONFIG])}
        unwanted.update(QUANTIZATION_FILES if weights.is_decoded else ())
        for name in names:
            if folder and name not in unwanted and (name != CONFIG or is_adapter):
                self._add(part.subfolder + name, (folder, name))
        if is_adapter and to.is_model and to.form == "shards":
            self._warn("PEFT loads an adapter only from one file; drop --shard-size")
        if to.is_model and not is_adapter:
            self._plan_config(part, weights, folder, is_copied=CONFIG in names)
        if weights.is_quantized and not names and self._loses_settings(part):
            self._warn(
                "the weights are quantized, and the config that says how does not go with them; "
                "write a folder with its side files (OUT/), or add --decode"
            )

    def _loses_settings(self, part: Part) -> bool:
        """Return whether the input has settings of quantization that the output's folder lacks."""
        folder = part.plan.source.folder
        settings = _settings_in(folder, "") if folder else {}
        return bool(settings) and settings != _settings_in(self._out, part.subfolder)

    def _plan_config(
        self, part: Part, weights: Weights, folder: Folder | None, is_copied: bool
    ) -> None:
        name, origin = part.subfolder + CONFIG, None
        if folder and is_copied:
            with located(folder.path):
                origin = read_config(folder)
        if self._out.has(name):
            self._mend_old_config(name, weights, origin)
        elif folder and origin is not None:
            config = weights.mended(origin, origin)
            self._add(name, (folder, CONFIG) if config == origin else _text_of(config))
        if origin and any(t.source.shape != t.result.shape for t in part.plan.tensors):
            self._warn(f"shapes have changed, and the sizes in {name} have not")
        for stale in (part.subfolder + each for each in QUANTIZATION_FILES if weights.is_decoded):
            if self._out.has(stale):
                self._warn(f"{self._out.path_of(stale)} is false of decoded weights; remove it")

    def _mend_old_config(self, name: str, weights: Weights, origin: Config | None) -> None:
        try:
            old = read_config(self._out, name)
        except DamagedError:
            self._differing += [name] if origin is not None else []
            return
        config = weights.mended(old, origin)
        if origin is not None and config != weights.mended(origin, origin):
            self._differing.append(name)
        if config == old:
            return
        if self._to.force and self._to.side_files:
            self._contents[name] = _text_of(config)
            self.replacing.append(name)
        else:
            keys = abbreviate([key for key in old | config if old.get(key) != config.get(key)])
            way = "--force mends it" if self._to.side_files else "--no-side-files leaves it so"
            self._warn(f"{self._out.path_of(name)} is now wrong about {keys}; {way}")

    def _add(self, name: str, content: Content) -> None:
        if not self._out.has(name):
            self._contents[name] = content
            self.added.append(name)
        elif not _is_same(content, (self._out, name)):
            self._differing.append(name)


def _folder_of(origin: Contents) -> tuple[Folder | None, bool]:
    """Return an input's folder, and whether that is what the user named."""
    fs = origin.folder.fs if origin.folder else LOCAL
    if origin.path and fs.is_folder(origin.path):
        return Folder(fs, origin.path), True
    return origin.folder, False


def _settings_in(folder: Folder, subfolder: str) -> Config:
    with suppress(DamagedError):
        settings = quantization_in(read_config(folder, subfolder + CONFIG))
        return settings or read_config(folder, subfolder + QUANTIZATION_FILES[0])
    return {}


def _text_of(config: Config) -> bytes:
    return json.dumps(config, indent=2).encode() + b"\n"


def _opened(content: Content) -> Source:
    if isinstance(content, bytes):
        return MemorySource(memoryview(content), CONFIG)
    folder, name = content
    return folder.fs.open(folder.path_of(name))


def _is_same(first: Content, second: Content) -> bool:
    with _opened(first) as a, _opened(second) as b:
        steps = zip(steps_of(a), steps_of(b), strict=True)
        return a.size == b.size and all(x.tobytes() == y.tobytes() for x, y in steps)
