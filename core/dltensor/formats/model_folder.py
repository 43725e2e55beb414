"""Finds the weights in a folder: the one file or index that its own library would load."""

from __future__ import annotations

import os
import re

from dltensor.files.filesystem import Folder
from dltensor.formats import shards
from dltensor.formats.registry import Format, format_by_suffix, formats_with
from dltensor.model.errors import (
    DltError,
    NotFoundError,
    UnknownFormatError,
    UnsupportedError,
    UsageError,
)
from dltensor.model.units import abbreviate

# In a folder with several sets of weights, the first of these is what its library would load.
_USUAL_NAMES = [
    name + ending
    for name in (
        "model.safetensors",
        "diffusion_pytorch_model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.bin",
        "flax_model.msgpack",
        "tf_model.h5",
        "adapter_model.safetensors",
        "adapter_model.bin",
    )
    for ending in ("", shards.SUFFIX)
] + [shards.OF_A_FOLDER]
# What lies beside weights under a suffix that could be theirs.
_NOT_WEIGHTS = r"training_args\.bin|(optimizer|scheduler|scaler|rng_state\w*)\.pth?|.*\.txt"
# What lies beside the data.pkl of unzipped TorchScript.
_SCRIPT_PARTS = {"constants.pkl", "traced_inputs.pkl"}
_MOST_LOOKED_INTO = 16
# The files by which a checkpoint is known where its folder cannot be listed.
_OF_RANKS = (
    *(".metadata", "latest", "_METADATA", "_CHECKPOINT_METADATA", "checkpoint", "saved_model.pb"),
    *(f"{start}zero_pp_rank_0_mp_rank_00_optim_states.pt" for start in ("", "bf16_")),
)
_OF_MEGATRON = r"latest_checkpointed_iteration\.txt|mp_rank_\d+(_\d+)*"
ADAPTER_STEM = "adapter_model"
# How a file's name begins, and the stem under which its library looks for it as safetensors.
_STEMS = {
    ADAPTER_STEM: ADAPTER_STEM,
    "diffusion_": "diffusion_pytorch_model",
    "pytorch_lora_weights": "pytorch_lora_weights",
    "open_clip_": "open_clip_model",
}


def usual_stem(name: str) -> str:
    """Return the stem that the weights in the file `name` should have in a model folder."""
    return next((stem for start, stem in _STEMS.items() if name.startswith(start)), "model")


def names_in(folder: Folder) -> list[str]:
    """Return the names in a folder. A web server lists none, and is asked for the likely ones."""
    try:
        return folder.names()
    except UnsupportedError:
        return next(([name] for name in (*_USUAL_NAMES, *_OF_RANKS) if folder.has(name)), [])


def checkpoint_in(folder: Folder, names: list[str]) -> Format | None:
    """Return the format of a folder of ranks, unless a whole model has been saved among them."""
    if not set(names).isdisjoint(_USUAL_NAMES):
        return None
    if any(re.fullmatch(_OF_MEGATRON, n) for n in names) or {".metadata", "common.pt"} <= {*names}:
        raise UnsupportedError(
            "this is Megatron's own layout, which only Megatron can put together"
        )
    rows = formats_with("claims_folder")
    return next((r for r in rows if r.claims_folder and r.claims_folder(folder, names)), None)


def weights_in(folder: Folder, names: list[str]) -> list[str]:
    """Return the name of one file or index, or else those of all the files of one set."""
    names = [name for name in names if not name.startswith(".")]
    indexes = [name for name in names if name.endswith(shards.SUFFIX)]
    files = [name for name in names if format_by_suffix(name)]
    if "data.pkl" in files and "code" in names:
        files = [name for name in files if name not in _SCRIPT_PARTS]
    found = (
        [name for name in _USUAL_NAMES if name in names][:1]
        or [name for name in indexes if "safetensors" in name]
        or indexes
        or [name for name in files if not re.fullmatch(_NOT_WEIGHTS, name)]
    )
    if not found:
        raise _nothing_in(folder, names)
    matches = [re.fullmatch(shards.NUMBERED_SHARD, name) for name in found]
    if all(matches) and len(sets := {match.group(1, 3, 4) for match in matches if match}) == 1:
        stem, count, suffix = sets.pop()
        first = 0 if found[0].startswith(f"{stem}-00000-") else 1
        numbers = range(first, max(first + int(count), len(found)))
        return [shards.shard_name(stem, number, int(count), suffix) for number in numbers]
    if len(found) > 1 and {os.path.splitext(name)[1] for name in found} != {".npy"}:
        raise UsageError(
            f"this is a folder with several tensor files; name one: {abbreviate(found)}"
        )
    return found


def _nothing_in(folder: Folder, names: list[str]) -> DltError:
    inner = (folder.child(name) for name in names[:_MOST_LOOKED_INTO])
    marks = [*_USUAL_NAMES, *_OF_RANKS, "data.pkl"]  # the last is an unzipped checkpoint's
    if models := [each.name for each in inner if each and any(map(each.has, marks))]:
        return UsageError(
            f"the weights are in folders within this one; name one: {abbreviate(models, 6)}"
        )
    if folder.fs.has_folders:
        return UnknownFormatError("this is a folder with no shard index or tensor file in it")
    return NotFoundError("not found: there is no store, shard index or model file here")
