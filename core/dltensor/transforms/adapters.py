"""Reads a LoRA adapter, PEFT's or kohya's, as a list of what it does to a model's modules."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

from dltensor.arrays.entry import Entry
from dltensor.arrays.sparse import dense_array
from dltensor.arrays.views import astype
from dltensor.formats.base import Contents
from dltensor.formats.side_files import ADAPTER_CONFIG
from dltensor.model.dtype import FLOAT64
from dltensor.model.errors import DamagedError, UnsupportedError, UsageError
from dltensor.transforms.decode import read_config

_PEFT_PREFIX = "base_model.model."
# How a name ends, for each role that a tensor has in its module.
_ROLES = {
    "down": r"lora(_A|[._]down)(\.default)?\.weight",
    "up": r"lora(_B|[._]up)(\.default)?\.weight",
    "embedding_down": r"lora_embedding_A(\.default)?",
    "embedding_up": r"lora_embedding_B(\.default)?",
    "magnitude": r"lora_magnitude_vector(\.default)?(\.weight)?",
    "bias": r"lora_B(\.default)?\.bias",
    "alpha": r"alpha",
}
_FACTOR = re.compile(rf"(.+)\.(?:{'|'.join(f'(?P<{k}>{v})' for k, v in _ROLES.items())})")
_OF_A_METHOD = re.compile(r"lora[._]|hada_|lokr_|dora_")
# How a name begins in kohya's files and diffusers', and the parts of a pipeline that this means.
_PARTS = {
    "lora_unet_": ("unet", "transformer"),
    "lora_transformer_": ("transformer",),
    "lora_te_": ("text_encoder",),
    "lora_te1_": ("text_encoder",),
    "lora_te2_": ("text_encoder_2",),
    **{f"{part}.": (part,) for part in ("unet", "transformer", "text_encoder", "text_encoder_2")},
}
# PEFT alters the base when it loads an adapter that began in one of these ways.
_ALTERING_STARTS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_UNKNOWN_SETTINGS = (
    *("target_parameters", "trainable_token_indices", "layer_replication"),
    *("alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora"),
)


class AdapterPath(NamedTuple):
    path: str
    scale: float = 1.0

    @staticmethod
    def parse_all(specs: Any) -> tuple[AdapterPath, ...]:
        """Parse one adapter or several. Each is `PATH[:SCALE]`, or a pair of the two."""
        is_pair = isinstance(specs, tuple) and len(specs) == 2 and isinstance(specs[1], Real)
        is_one = is_pair or isinstance(specs, str | os.PathLike)
        return tuple(map(_parsed, [specs] if is_one else specs))


def _parsed(spec: Any) -> AdapterPath:
    path, scale = spec if isinstance(spec, tuple) else (spec, None)
    path = os.fspath(path)
    if scale is None and ":" in path and not os.path.exists(path):
        with suppress(ValueError):
            path, scale = path.rpartition(":")[0], float(path.rpartition(":")[2])
    if scale is not None and not math.isfinite(scale):
        raise UsageError(f"the scale of --lora is {scale}", path)
    return AdapterPath(path, 1.0 if scale is None else float(scale))


@dataclass
class Module:
    """The tensors of one adapted module, by role. `parts` are those of a pipeline it may be in."""

    name: str
    parts: tuple[str, ...] = ()
    tensors: dict[str, Entry] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)

    def alpha(self) -> float | None:
        if stored := self.tensors.get("alpha"):
            if stored.data.size != 1:
                raise DamagedError(f'"{stored.name}" is not one number')
            return float(astype(dense_array(stored), FLOAT64).read_all().item())
        try:
            for pattern, alpha in (self.settings.get("alpha_pattern") or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", self.name):
                    return float(alpha)
            alpha = self.settings.get("lora_alpha")
            return None if alpha is None else float(alpha)
        except (re.error, AttributeError, TypeError, ValueError) as error:
            raise DamagedError(f"the alpha in {ADAPTER_CONFIG} is malformed: {error}") from None


class Adapter:
    """`replacements` are tensors that are saved whole, by their names in the model.

    `strays` are tensors of a method that is not known.
    """

    def __init__(self, contents: Contents, scale: float) -> None:
        self.contents, self.scale = contents, scale
        self.settings = read_config(contents.folder, ADAPTER_CONFIG) if contents.folder else {}
        self.modules: dict[str, Module] = {}
        self.replacements: dict[str, Entry] = {}
        self.strays: list[Entry] = []
        _check(self.settings)
        for name, entry in contents.entries.items():
            inner = name.removeprefix(_PEFT_PREFIX)
            match = _FACTOR.fullmatch(inner)
            if (
                match
                and match.lastgroup
                and (self._has_factors(name) or match.lastgroup != "alpha")
            ):
                if match[1] not in self.modules:
                    self.modules[match[1]] = self._module(match[1], is_peft=inner != name)
                self.modules[match[1]].tensors[match.lastgroup] = entry
            elif _OF_A_METHOD.search(name) or not (self.settings or inner != name):
                self.strays.append(entry)
            else:
                self.replacements[inner.replace(".base_layer.", ".")] = entry
        if not self.modules:
            raise UsageError("this is no LoRA adapter: it has no lora_A or lora_down tensor")

    def _has_factors(self, alpha: str) -> bool:
        stem, endings = alpha.removesuffix("alpha"), ("_down", "_A", ".down", "_A.default")
        return any(f"{stem}lora{ending}.weight" in self.contents.entries for ending in endings)

    def _module(self, name: str, is_peft: bool) -> Module:
        start = next((start for start in _PARTS if name.startswith(start) and not is_peft), None)
        if start is None:
            return Module(name, settings=self.settings)
        # diffusers keeps the settings of each part in the metadata, under the part's name.
        settings = self.settings
        with suppress(KeyError, ValueError, TypeError, AttributeError):
            saved = json.loads(self.contents.groups[""]["lora_adapter_metadata"].value).items()
            settings = {k.removeprefix(start): v for k, v in saved if k.startswith(start)}
        return Module(name.removeprefix(start), _PARTS[start], settings=settings)


def _check(settings: Mapping[str, Any]) -> None:
    if (kind := str(settings.get("peft_type", "LORA"))).upper() != "LORA":
        raise UnsupportedError(f'its peft_type is "{kind[:40]}", and only LORA can be merged')
    if (start := str(settings.get("init_lora_weights"))).lower().startswith(_ALTERING_STARTS):
        raise UnsupportedError(
            f"it began as {start[:40]}, which alters the base model, so adding it would be wrong; "
            "have PEFT save it as a plain LoRA, with path_initial_model_for_weight_conversion"
        )
    for key in (key for key in _UNKNOWN_SETTINGS if settings.get(key)):
        raise UnsupportedError(f"its config has {key}, which cannot be merged")
