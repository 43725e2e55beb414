"""Finds how a file's stored tensors are encoded, and replaces them by the tensors meant."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from dltensor.arrays.entry import Entry
from dltensor.encodings.base import AS_STORED, SEE_DECODE, Encoded, Hints
from dltensor.encodings.registry import SCHEMES, find_encodings, may_need_config
from dltensor.files.filesystem import Folder
from dltensor.formats.base import Contents, ReadOptions, parse_json
from dltensor.formats.open import ReadFile, open_contents, read_file
from dltensor.model import limits
from dltensor.model.dtype import FLOAT32, DType
from dltensor.model.errors import DamagedError, DeniedError, DltError, UsageError
from dltensor.model.info import Change, Other
from dltensor.model.units import abbreviate, pluralize


def open_meant(
    path: str, options: ReadOptions, resources: ExitStack, read: ReadFile = read_file
) -> Contents:
    """Open a file with its encodings found, and decoded if the options ask for that."""
    return decoded(open_contents(path, options, resources, read), options)


def decoded(
    stored: Contents,
    options: ReadOptions,
    changed: Callable[[Collection[str]], Collection[str]] = lambda _: (),
    is_computed: bool = False,
) -> Contents:
    """Return the contents with `encodings` filled in, and those decoded that have to be.

    `--decode` decodes them all. Without it, a quantized weight is decoded if the job changes it or
    a part: `changed` picks those from some names. A job that `is_computed`, such as an average,
    decodes every tensor, and gives weights the config's dtype.
    """
    if options.decode and options.stored:
        raise UsageError("--decode and --stored contradict each other; choose one")
    if options.stored or stored.encodings:
        return stored
    contents = _with_encodings(stored)
    if (error := contents.decode_error) and (
        options.decode or is_computed or changed(contents.entries)
    ):
        error.detail += f"; {AS_STORED}"
        raise error.locate(contents.path)
    if options.decode:
        return _replace_parts(contents, contents.encodings, None)
    if is_computed:
        chosen = [each for each in contents.encodings if each.name not in contents.opaque]
        return _replace_parts(contents, chosen, _dtype_of(contents.config))
    weights = [each for each in contents.encodings if SCHEMES[each.scheme].is_quantization]
    touched = set(changed({name for each in weights for name in (each.name, *each.parts)}))
    chosen = [each for each in weights if not touched.isdisjoint((each.name, *each.parts))]
    return _replace_parts(contents, chosen, None)


def _with_encodings(stored: Contents) -> Contents:
    contents, own = replace(stored), stored.groups[""]
    if any("@" in key for key in own) or any(e.attributes for e in stored.entries.values()):
        from dltensor.encodings.cf import with_markers

        contents.entries = {name: with_markers(e, own) for name, e in stored.entries.items()}
    try:
        settings = {}
        if stored.folder and may_need_config(stored.entries):
            contents.config = read_config(stored.folder)
            if "quantization_config" not in contents.config:
                settings = read_config(stored.folder, "quantize_config.json")
        hints = Hints(contents.config, settings, stored.nodes, own, stored.opaque)
        contents.encodings = find_encodings(stored.entries, hints)
    except DltError as error:  # a job that takes the tensors as stored goes on
        contents.decode_error = error
    return contents


def read_config(folder: Folder, name: str = "config.json") -> dict[str, Any]:
    """Return a JSON object that lies beside a model, or an empty one if there is none."""
    try:
        source = folder.open(name)
    except DeniedError:  # a signed URL is for one file, and a bucket may hide what it lacks
        if folder.fs.has_folders:
            raise
        return {}
    if source is None:
        return {}
    with source:
        limits.HEADER_BYTES.check(source.size)
        config = parse_json(source.read(0, source.size), name)
    if not isinstance(config, dict):
        raise DamagedError(f"damaged: {name} is not a JSON object")
    return config


def _dtype_of(config: Mapping[str, Any]) -> DType | None:
    """Return the type that the model had before it was quantized, if the config says."""
    with suppress(DltError):
        dtype = DType.parse(str(config.get("dtype") or config.get("torch_dtype")))
        if dtype.kind == "float" and dtype.bits >= 16:
            return dtype
    return None


def _replace_parts(contents: Contents, chosen: list[Encoded], dtype: DType | None) -> Contents:
    """Put each result where the first of its parts was. `dtype` is what float32 is rounded to."""
    if not chosen:
        return contents
    owners: dict[str, list[Encoded]] = {}
    for each in chosen:
        for name in (*each.parts, *each.unused):
            owners.setdefault(name, []).append(each)
    entries: dict[str, Entry] = {}
    for name in (*contents.entries, *contents.opaque):
        if name in contents.entries and name not in owners:
            entries[name] = contents.entries[name]
        for result in (result for each in owners.get(name, ()) for result in each.results):
            if result.name in contents.entries and result.name not in owners:
                detail = f"it is stored both as it is and encoded; {AS_STORED}"
                raise DamagedError(detail, contents.path, result.name)
            is_rounded = dtype and result.dtype == FLOAT32
            entries[result.name] = replace(result, final_dtype=dtype) if is_rounded else result
    used_keys, names = {key for e in chosen for key in e.used_metadata}, {e.name for e in chosen}
    own = {key: found for key, found in contents.groups[""].items() if key not in used_keys}
    notes = (
        Change("decoded", f"decoded from {each.scheme}", result.name)
        for each in chosen
        for result in each.results
    )
    fields = {name: found for each in chosen for name, found in each.opaque.items()}
    others = [other for other in contents.others if other.name not in owners]
    return replace(
        contents,
        entries=entries,
        groups=contents.groups | {"": own},
        others=[*others, *(Other(name, found.kind) for name, found in fields.items())],
        opaque={k: v for k, v in contents.opaque.items() if k not in owners} | fields,
        encodings=[each._replace(is_decoded=each.name in names) for each in contents.encodings],
        changes=[*contents.changes, *notes],
        warnings=[text for text in contents.warnings if not text.endswith(SEE_DECODE)],
        shard_sources={k: v for k, v in contents.shard_sources.items() if k not in owners},
    )


def still_encoded(contents: Contents, names: Collection[str]) -> list[Encoded]:
    """Return the encodings that were not decoded, and that have a part among `names`."""
    return [
        each
        for each in contents.encodings
        if not each.is_decoded and any(part in names for part in each.parts)
    ]


def stored_notes(contents: Contents, names: Collection[str]) -> Iterator[str]:
    """Yield what to tell someone who is looking at the values of these tensors."""
    if contents.decode_error:
        yield f"the values are as stored, and --decode fails: {contents.decode_error.detail}"
    if found := still_encoded(contents, names):
        yield f"the values are as stored, with {_counted(found)}; {SEE_DECODE}"


def _counted(encodings: Iterable[Encoded]) -> str:
    counts = Counter(each.scheme for each in encodings)
    return ", ".join(f"{pluralize(n, 'tensor')} encoded as {name}" for name, n in counts.items())


def parted_weights(contents: Contents, kept: Collection[str]) -> Iterator[Change]:
    """Warn of each quantized weight of which a copy keeps some parts and not others."""
    for each in still_encoded(contents, kept):
        if lost := [part for part in each.parts if part not in kept]:
            message = f"copied as stored, without {abbreviate(lost)}; --decode gives what it means"
            yield Change("compatibility", message, next(p for p in each.parts if p in kept))
