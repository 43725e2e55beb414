"""Finds a model's side files: all in its folder but weights and the state of its training."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import NamedTuple

from dltensor.files.filesystem import Folder
from dltensor.formats.base import parse_json
from dltensor.formats.registry import format_by_suffix, formats_with
from dltensor.model import limits
from dltensor.model.errors import DeniedError, UnsupportedError

CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX = "config.json", "adapter_config.json", "model_index.json"
_CONFIGS = (CONFIG, ADAPTER_CONFIG, PIPELINE_INDEX)
# The list of a sentence-transformers model's modules, some of which have weights of their own.
_MODULES = "modules.json"

# What is taken from a folder that may hold anything. A web server is asked for the plain names.
_KNOWN = (
    *_CONFIGS,
    _MODULES,
    *"""
    generation_config.json quantize_config.json params.json scheduler_config.json
    sentence_bert_config.json config_sentence_transformers.json
    preprocessor_config.json processor_config.json video_preprocessor_config.json
    tokenizer.json tokenizer_config.json tokenizer.model special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt normalizer.json spiece.model sentencepiece.bpe.model tekken.json
    chat_template.jinja chat_template.json additional_chat_templates README.md LICENSE
    LICENSE.* NOTICE* *_config.json *.tiktoken *.spm
    modeling_*.py configuration_*.py tokenization_*.py *processing_*.py
    """.split(),  # noqa: SIM905
)
# Weights that no row of the registry claims, and the indexes of shards.
_WEIGHTS = re.compile(
    r".*\.(ot|tflite|mlmodel|pdparams|nemo|engine|ggml|llamafile|index|onnx[._]data"
    r"|data-\d+-of-\d+|index(\.\w+)?\.json)"
)
# What no loader of the model needs: training state, and the same weights for other programs.
_NEEDLESS = re.compile(
    r"\..*|__pycache__|runs|wandb|latest|zero_to_fp32\.py|trainer_state\.json|events\.out\..*"
    r"|checkpoint(-\d+)?|global_step\d+|training_args\.bin"
    r"|_(CHECKPOINT_)?METADATA|_sharding|d|array_metadatas|.*ocdbt.*"  # Orbax's
    r"|(optim|scheduler|scaler|rng_state|random_states|.*rank_?\d).*\.(pth?|bin|pkl)"
    r"|original|onnx|openvino|coreml|.*\.(gguf|onnx|onnx[._]data|tflite|ot|distcp)"
)
_SAME_WEIGHTS = re.compile(r"((diffusion_)?(pytorch|flax)_|tf_|openvino_)?model\b|consolidated")


class Found(NamedTuple):
    """Relative paths. `unknown` were left for holding tensors, though a loader may want them."""

    side_files: list[str]
    unknown: list[str]


def side_files_in(folder: Folder, is_named: bool, skipped: Collection[str] = ()) -> Found:
    """Return the files that go with a model. `skipped` are paths of weights and folders to pass.

    Only a folder that the user `is_named` and that has a config is taken for the model's own. Any
    other may be a home or a download folder, so it gives only the files that are known by name.
    """
    has_config = any(_has(folder, name) for name in _CONFIGS)
    found = Found([], [])
    if not has_config and not is_named:
        return found
    names, real = _names(folder), {folder.fs.real_path(path).rstrip("/") for path in skipped}
    if not (has_config and is_named):
        names = [name for name in names if any(fnmatchcase(name, known) for known in _KNOWN)]
    modules = subfolders_in(folder, _MODULES)
    parts = subfolders_in(folder, PIPELINE_INDEX) if is_named else []
    # With a slash, even a web server's folder is known for one.
    listed = {name: f"{name}/" for name in (*modules, *parts) if folder.child(f"{name}/")}
    for name in ({name: name for name in names} | listed).values():
        paths = list(_walk(folder, name, real))
        if name.rstrip("/") in modules or not any(map(_holds_tensors, paths)):
            found.side_files.extend(paths)
        elif not _SAME_WEIGHTS.match(name):
            found.unknown.append(name)
    return found


def _has(folder: Folder, name: str) -> bool:
    try:
        return folder.has(name)
    except DeniedError:  # a signed URL is for one file, and a bucket may hide what it lacks
        return False


def _names(folder: Folder) -> list[str]:
    try:
        return folder.names()
    except UnsupportedError:  # a web server does not list its folders
        return [name for name in _KNOWN if "*" not in name and _has(folder, name)]


def _walk(folder: Folder, name: str, skipped: set[str]) -> Iterator[str]:
    """Yield the file `name`, or the files under it."""
    if _NEEDLESS.fullmatch(name):
        return
    real = folder.fs.real_path(folder.path_of(name)).rstrip("/")
    if (child := folder.child(name)) is None:
        # A cache links equal files to one blob, so only weights are passed by their real paths.
        yield from () if real in skipped and _holds_tensors(name) else (name,)
    elif real not in skipped:
        above = skipped | {real, folder.fs.real_path(folder.path)}  # a link may lead back up
        paths = (path for inner in _names(child) for path in _walk(child, inner, above))
        yield from (f"{name.rstrip('/')}/{path}" for path in paths)


def _holds_tensors(path: str) -> bool:
    row, name = format_by_suffix(path), path.rpartition("/")[2]
    marks_store = any(name in each.store_marks for each in formats_with("store_marks"))
    return bool(row and not row.is_text) or marks_store or bool(_WEIGHTS.fullmatch(name))


def subfolders_in(folder: Folder, listing: str) -> list[str]:
    """Return the folders that a pipeline's index, or a list of modules, names."""
    if not _has(folder, listing):
        return []
    with folder.fs.open(folder.path_of(listing)) as source:
        limits.HEADER_BYTES.check(source.size)
        listed = parse_json(source.read(0, source.size), listing)
    if isinstance(listed, dict):
        return [name for name, maker in listed.items() if isinstance(maker, list) and any(maker)]
    with suppress(TypeError, KeyError):
        return [str(module["path"]) for module in listed if module["path"]]
    return []
