"""joblib's arrays, whose bytes interrupt the pickle.

In an array's place is a `NumpyArrayWrapper` with its class, shape, order and dtype. After the BUILD
that gives it these come a count of padding bytes and the padding (from joblib 1.2), and then the
values; or, if the dtype holds objects, a pickle of the array. The reference is
`joblib/numpy_pickle.py`.
"""

from __future__ import annotations

import math

from dltensor.formats.shared.pickles import nodes, numpy_objects
from dltensor.formats.shared.pickles.nodes import Call, Long
from dltensor.formats.shared.pickles.parser import Unpickler
from dltensor.model.errors import DamagedError
from dltensor.model.info import checked_shape

_WRAPPER = "joblib.numpy_pickle.NumpyArrayWrapper"  # scikit-learn once had a copy of its own
_WHAT = "an array of joblib's"


class JoblibUnpickler(Unpickler):
    """Reads any pickle, and gives each of joblib's arrays the node that `pickle` would have."""

    def after_build(self, node: Call) -> None:
        if not node.name.endswith(_WRAPPER):
            return
        state = nodes.fields(node.state, 16)
        shape, dtype = nodes.counts(state.get("shape")), state.get("dtype")
        if numpy_objects.holds_objects(dtype):
            inner = Unpickler(self.storage, self.ledger)
            inner.source, inner.position = self.source, self.position
            if type(array := inner.load()) is not Call:
                raise DamagedError(f"damaged: {_WHAT} is not followed by its objects")
            node.name, node.args, node.state = array.name, array.args, array.state
            self.position = inner.position
            return
        if shape is None or (itemsize := numpy_objects.itemsize_of(dtype)) is None:
            raise DamagedError(f"damaged: {_WHAT} has no shape and dtype")
        if state.get("numpy_array_alignment_bytes") is not None:
            self.skip(self.integer("B", _WHAT), _WHAT)
        nbytes = math.prod(checked_shape(shape)) * itemsize
        data = Long("bytes", self.storage, self.skip(nbytes, _WHAT), nbytes)
        node.name, node.args = numpy_objects.ARRAYS[0], (state.get("subclass"),)
        node.state = shape, dtype, state.get("order") == "F", data
