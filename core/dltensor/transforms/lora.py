"""Adds LoRA adapters into a model's weights, as PEFT's `merge_and_unload` does.

What fits no weight becomes an `Unreadable` under the adapter's name for it, for `-x` to leave out.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from dltensor.arrays.base import Array
from dltensor.arrays.entry import Entry, find_ties
from dltensor.arrays.sparse import dense_array
from dltensor.arrays.stored import Unreadable
from dltensor.arrays.sums import LowRankUpdate, weighted_sum
from dltensor.arrays.views import Transposed, reshaped
from dltensor.encodings.parts import is_conv1d
from dltensor.formats.base import Contents
from dltensor.model.errors import DltError, UnsupportedError, UsageError
from dltensor.model.info import Change, ChangeKind, shape_text
from dltensor.transforms.adapters import Adapter, Module
from dltensor.transforms.decode import read_config

_HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|word_embeddings|tok_embeddings|shared)\.weight")
_WITH_A_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
# The most leading parts of a name that the model may have and the adapter lack.
_MOST_WRAPPERS = 3


def with_adapters(
    base: Contents, adapters: Iterable[Adapter], other_parts: Collection[str]
) -> Contents:
    """Return the model with each adapter added in turn, less what is for `other_parts`."""
    model = replace(base, entries=dict(base.entries), changes=list(base.changes))
    model.config = base.config or (read_config(base.folder) if base.folder else {})
    model.config_changes = dict(base.config_changes)
    for adapter in adapters:
        model.files = [*model.files, *adapter.contents.files]
        model.sources = [*model.sources, *adapter.contents.sources]
        _Merger(model, adapter).run(other_parts)
    return model


class _Names:
    """Finds the model's name for an adapter's. Either may lack the other's outermost modules."""

    def __init__(self, names: Iterable[str]) -> None:
        self._whole, self._inner = dict[str, list[str]](), dict[str, list[str]]()
        for name in names:
            steps = name.split(".")  # kohya writes `_` for each dot
            self._whole.setdefault("_".join(steps), []).append(name)
            for skipped in range(1, min(_MOST_WRAPPERS + 1, len(steps) - 1)):
                self._inner.setdefault("_".join(steps[skipped:]), []).append(name)

    def get(self, name: str) -> str | None:
        flat, inner = name.replace(".", "_"), name.partition(".")[2].replace(".", "_")
        inner = inner if name.count(".") > 1 else flat.removeprefix("text_model_")
        found = self._whole.get(flat) or self._inner.get(flat) or self._whole.get(inner) or []
        return name if name in found else found[0] if len(found) == 1 else None


class _Merger:
    def __init__(self, model: Contents, adapter: Adapter) -> None:
        self._model, self._adapter, self._entries = model, adapter, model.entries
        self._names, self._path = _Names(model.entries), adapter.contents.path
        self._ties = find_ties(model.entries.values())
        self._embedding = next(filter(_EMBEDDING.fullmatch, model.entries), None)
        self._changed: set[str] = set()

    def run(self, other_parts: Collection[str]) -> None:
        adapter, entries = self._adapter, self._entries
        has_head = self._names.get(_HEAD)
        if self._embedding and not has_head and self._may_tie_a_head():
            entries[_HEAD] = entries[self._embedding].renamed(_HEAD)
            self._names, self._ties = _Names(entries), self._ties | {_HEAD: self._embedding}
        for name, saved in adapter.replacements.items():
            self._replace(name, saved)
        merged: set[str | None] = set()
        for module in adapter.modules.values():
            if not set(module.parts).isdisjoint(other_parts):
                continue
            target = self._names.get(f"{module.name}.weight")
            try:
                if target is None or target in merged:
                    raise UsageError("no weight of the model is named like it")
                merged.add(target)
                self._merge(module, target)
            except DltError as error:
                self._refuse(module.tensors.values(), error)
        self._refuse(adapter.strays, UnsupportedError("it is no part of a LoRA that dlt knows"))
        self._untie(is_head_made_up=not has_head and _HEAD in self._ties)

    def _may_tie_a_head(self) -> bool:
        """Return whether loaders make a missing head from the embedding, as they do by default."""
        config = self._model.config
        names = [*self._adapter.modules, *self._adapter.replacements]
        is_wanted = str(config.get("architectures") or "").endswith(
            tuple(f"{ending}']" for ending in _WITH_A_HEAD)
        ) or any(name.startswith("lm_head") for name in names)
        return is_wanted and config.get("tie_word_embeddings") is not False

    def _note(self, kind: ChangeKind, message: str, name: str) -> None:
        self._model.changes.append(Change(kind, message, name))

    def _refuse(self, tensors: Iterable[Entry], error: DltError) -> None:
        for entry in tensors:
            self._entries[entry.name] = entry.with_data(
                Unreadable(entry.dtype, entry.data.shape, error.locate(self._path))
            )

    def _set(self, name: str, values: Array) -> None:
        """Give a tensor new values, which are rounded to its dtype once all edits are done."""
        old = self._entries[name]
        final = old.final_dtype or dense_array(old).dtype
        final_dtype = None if final == values.dtype else final
        self._entries[name] = replace(
            old.with_data(values), final_dtype=final_dtype, source_format=None
        )
        self._changed.add(name)

    def _replace(self, name: str, saved: Entry) -> None:
        if (target := self._names.get(name)) is None:
            self._entries[name] = saved.renamed(name)
            self._note("compatibility", f"added from {self._path}; the model lacked it", name)
            return
        old = self._entries[target]
        self._set(target, dense_array(saved))
        self._note("combined", f"replaced by that of {self._path}", target)
        if ".base_layer." in saved.name:  # it was saved while still tied
            for twin in self._tied_to(target):
                self._set(twin, dense_array(saved))
            self._changed -= {target, *self._tied_to(target)}
        if old.shape != saved.shape and target == self._embedding and len(saved.shape) == 2:
            self._model.config_changes["vocab_size"] = saved.shape[0]
        elif old.shape != saved.shape and target != _HEAD:
            shapes = f"{shape_text(old.shape)}, and is now {shape_text(saved.shape)}"
            self._note("compatibility", f"it was {shapes}, which the config does not say", target)

    def _tied_to(self, name: str) -> list[str]:
        first = self._ties.get(name, name)
        return [n for n in (first, *(k for k, v in self._ties.items() if v == first)) if n != name]

    def _merge(self, module: Module, target: str) -> None:
        tensors = {role: dense_array(entry) for role, entry in module.tensors.items()}
        base, is_embedding = dense_array(self._entries[target]), "embedding_down" in tensors
        down, up = (tensors.get("embedding_" * is_embedding + role) for role in ("down", "up"))
        if not down or not up or min(len(down.shape), len(up.shape)) < 2 or not down.shape[0]:
            raise UsageError("it needs both of its two factors, each a matrix")
        if base.dtype.kind != "float":
            raise UnsupportedError(f'"{target}" is {base.dtype}, and no float')
        rank, rows, columns = down.shape[0], up.shape[0], math.prod(down.shape[1:])
        may_turn = module.settings.get("fan_in_fan_out") or is_conv1d(target, self._model.config)
        is_turned = is_embedding or bool(may_turn and base.shape == (columns, rows))
        wanted = (columns, rows) if is_turned else (rows, columns)
        if (
            math.prod(up.shape[1:]) != rank
            or (*base.shape[:1], math.prod(base.shape[1:])) != wanted
        ):
            raise UsageError(
                f"factors of {shape_text(up.shape)} and {shape_text(down.shape)} do not fit "
                f'"{target}", which is {shape_text(base.shape)}'
            )
        left, right = reshaped(up, (rows, rank)), reshaped(down, (rank, columns))
        if norms := tensors.get("magnitude"):
            if norms.size != rows:
                raise UsageError(
                    f'{norms.size:,} magnitudes do not fit the {rows:,} outputs of "{target}"'
                )
            norms = reshaped(norms, (1, rows) if is_turned else (rows, 1))
        elif module.settings.get("use_dora"):
            raise UsageError("its config says DoRA, and its lora_magnitude_vector is missing")
        if is_turned:
            left, right = Transposed(right), Transposed(left)
        scale = self._scale(module, rank, target)
        if added := tensors.get("bias"):
            bias = self._entries.get(name := target.removesuffix("weight") + "bias")
            if bias is None or bias.shape != added.shape:
                raise UsageError(f'its bias of {shape_text(added.shape)} fits no "{name}"')
            self._set(name, weighted_sum([dense_array(bias), added], [1, scale]))
        update = LowRankUpdate(reshaped(base, wanted), left, right, scale, norms)
        self._set(target, reshaped(update, base.shape))
        self._note("combined", f"merged with {self._path}", target)

    def _scale(self, module: Module, rank: int, target: str) -> float:
        if (alpha := module.alpha()) is None:
            message = (
                f"{self._path} does not give its alpha, so that is taken as its rank; if it is "
                "not, give alpha / rank as the SCALE of --lora"
            )
            self._note("compatibility", message, target)
            return self._adapter.scale
        divisor = math.sqrt(rank) if module.settings.get("use_rslora") else rank
        return self._adapter.scale * alpha / divisor

    def _untie(self, is_head_made_up: bool) -> None:
        """Part the tied weights of which one has changed, or keep them equal if PEFT does."""
        parted = {k: v for k, v in self._ties.items() if k in self._changed or v in self._changed}
        if self._adapter.settings.get("ensure_weight_tying"):
            for name, first in parted.items():
                kept = self._entries[first if first in self._changed else name]
                self._entries |= {each: kept.renamed(each) for each in (name, first)}
            parted = {}
        for name, first in parted.items():
            message = (
                f'no longer tied to "{first}", as the adapter treats them differently; '
                "the config must have tie_word_embeddings false"
            )
            self._note("untied", message, name)
            self._model.config_changes["tie_word_embeddings"] = False
        if is_head_made_up and _HEAD not in parted:
            del self._entries[_HEAD]
        is_unsure = self._model.config.get("tie_word_embeddings") is not False and not self._ties
        if self._embedding in self._changed and is_unsure and not self._names.get(_HEAD):
            message = "it has changed, and so has any output layer that loaders tie to it"
            self._note("compatibility", message, self._embedding or "")
