"""What a scheme is given and gives back. Its row in `registry.py` says the rest.

A scheme's module offers `find(entries, hints) -> Iterable[Encoded]`. It reads headers, and at most
the few small tensors that hold settings. A weight that it recognizes and cannot decode, for a
missing scale or an unknown variant, gets an `Unreadable` result, so that `-x` can leave it out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dltensor.arrays.entry import Attribute, Entry, Opaque

AS_STORED = "--stored takes the tensors as they are"
# The end of a reader's warning that decoding answers.
SEE_DECODE = "--decode gives what they mean"
COMFY_SHAPE = "comfy.gguf.orig_shape."
# The `op_type` of a node whose inputs are the tensors in which Paddle holds bfloat16.
PADDLE_BFLOAT16 = "paddle.bfloat16"


class Node(NamedTuple):
    """A node of an ONNX graph, with its integer attributes, or a reader's remark in that form."""

    op_type: str
    inputs: tuple[str, ...]
    attributes: Mapping[str, int]


class Hints(NamedTuple):
    """What lies beside the tensors. A file that is absent gives an empty mapping."""

    config: Mapping[str, Any] = {}  # config.json
    quantize_config: Mapping[str, Any] = {}  # quantize_config.json
    nodes: Sequence[Node] = ()
    metadata: Mapping[str, Attribute] = {}  # the file's own
    opaque: Mapping[str, Opaque] = {}
    # The settings of the quantizer. Only the scheme that the config names is given them.
    settings: Mapping[str, Any] = {}


class Encoded(NamedTuple):
    """The stored tensors `parts`, which stand for `results`: one tensor, named `name`, or fields.

    Decoding drops the tensors `unused`, such as the scales of activations, and the keys
    `used_metadata` of the file's metadata. `is_decoded` is set once the results replace the parts.
    """

    name: str
    scheme: str
    parts: tuple[str, ...]
    results: tuple[Entry, ...]
    unused: tuple[str, ...] = ()
    used_metadata: tuple[str, ...] = ()
    is_decoded: bool = False
    opaque: Mapping[str, Opaque] = {}  # the fields that are not numeric
