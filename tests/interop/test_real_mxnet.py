import ml_dtypes
import numpy as np

import dltensor
from helpers import assert_holds, assert_same_bits, random_bits, read_all

NAMES = ["float16", "float32", "float64", "uint8", "int8", "int32", "int64", "bool"]
DUMP = "np.savez('seen.npz', **{k: v.asnumpy() for k, v in mx.nd.load('%s').items()})\n"


def test_mxnet_reads_what_we_write(mxnet):
    tensors = {f"arg:{name}": random_bits(name, (3, 5)) for name in NAMES}
    dltensor.save("dense.params", tensors)
    mxnet(DUMP % "dense.params")
    with np.load("seen.npz") as seen:
        for name, values in tensors.items():
            assert_same_bits(seen[name], values)


def test_mxnet_reads_sparse_bfloat16_and_scalars(mxnet):
    members = {"data": np.array([2, 1, 3], "f4"), "indices": np.array([1, 0, 1], "i4")}
    members |= {"indptr": [0, 3, 3], "shape": [2, 2], "format": b"csr"}
    np.savez("messy.npz", **{f"m/{role}": values for role, values in members.items()})
    dltensor.convert("messy.npz", "csr.params")
    dltensor.convert("messy.npz", "row_sparse.params", stype="row_sparse")
    dltensor.save("bf.params", {"m": np.array([1.5, -3], ml_dtypes.bfloat16)})
    dltensor.save("scalar.params", {"m": np.float32(2.5)})
    shown = mxnet("""
for stype in ("csr", "row_sparse"):
    m = mx.nd.load(stype + ".params")["m"]
    m.check_format()
    print(m.stype, m.asnumpy().tolist())
print(mx.nd.amp_cast(mx.nd.load("bf.params")["m"], dtype="float32").asnumpy().tolist())
mx.npx.set_np()
print(mx.npx.load("scalar.params")["m"].asnumpy().tolist())
""")
    matrix = "[[1.0, 5.0], [0.0, 0.0]]"
    assert shown.splitlines() == [f"csr {matrix}", f"row_sparse {matrix}", "[1.5, -3.0]", "2.5"]


def test_we_read_what_mxnet_writes(mxnet):
    mxnet(f"""
m = mx.nd.array([[0, 5, 0], [0, 0, 0], [7, 0, 9]])
arrays = {{name: m.astype(name) for name in {NAMES}}}
arrays.update(csr=m.tostype("csr"), rows=m.tostype("row_sparse"))
mx.nd.save("theirs.params", arrays)
{DUMP % "theirs.params"}
""")
    seen = read_all("seen.npz")
    assert len(seen) == 10
    assert_holds("theirs.params", seen)


def test_capsules_both_ways_with_no_copy(mxnet):
    shown = mxnet("""
import dltensor

theirs = mx.nd.array([[1, 2], [3, 4]])
ours = dltensor.from_dlpack(theirs.to_dlpack_for_write())
ours.data()[0, 0] = 9
row = mx.nd.from_dlpack(ours.handle.subtensor((1, 2), (1, 0)).tensor().__dlpack__())
row *= 2
row.wait_to_read()
print(theirs.asnumpy().tolist())

halves = dltensor.from_dlpack(mx.nd.amp_cast(theirs, dtype=np.dtype([("bfloat16", np.uint16)])))
back = mx.nd.from_dlpack(halves.__dlpack__())
print(halves.dtype, mx.nd.amp_cast(back, dtype="float32").asnumpy().tolist())
print(dltensor.from_dlpack(theirs.astype("bool")).dtype)
try:
    dltensor.from_dlpack(theirs.tostype("csr"))
except BufferError:
    print("refused")
""")
    matrix = "[[9.0, 2.0], [6.0, 8.0]]"
    assert shown.splitlines() == [matrix, f"bfloat16 {matrix}", "bool", "refused"]
