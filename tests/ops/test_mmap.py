import os
from pathlib import Path

import numpy as np
import pytest

import dltensor
from helpers import assert_same_bits, flip_byte, random_bits


@pytest.mark.parametrize(
    "suffix", ["safetensors", "npy", "npz", "pt", "h5", "gguf", "params", "nc", "bin"]
)
def test_plain_tensors_are_mapped_copy_on_write(suffix, dlt):
    array, path = random_bits("float32", (256, 96)), f"w.{suffix}"
    dltensor.save(path, {"w": array}, to_format="torch" if suffix == "bin" else None)
    before = Path(path).read_bytes()
    report = dlt("load", path, "--mmap", "--verify", "--json").json
    assert (report["mapped_nbytes"], report["arena_nbytes"]) == (array.nbytes, 0)
    first, second = (dltensor.load(path, mmap=True)["w"] for _ in range(2))
    first.fill(1)
    assert Path(path).read_bytes() == before
    os.unlink(path)
    assert_same_bits(second.data(), array)


def test_views_keep_their_strides():
    torch = pytest.importorskip("torch")
    base = torch.arange(24.0).reshape(4, 6)
    tensors = {"base": base, "tied": base, "turned": base.T, "stepped": base[1:, ::2]}
    torch.save(tensors, "v.pt")
    for name, tensor in dltensor.load("v.pt", mmap=True).items():
        assert (tensor.tolist(), tensor.strides) == (tensors[name].tolist(), tensors[name].stride())


def test_the_rest_is_read(dlt):
    array = np.arange(8192, dtype="f8") % 100
    tensors = {
        "plain": array,
        "cast": array + 1,
        "sparse": dltensor.MXTensor(np.eye(2)).tostype("csr"),
    }
    dltensor.save("m.h5", tensors)
    np.savez_compressed("z.npz", a=array)
    np.save("big.npy", array.astype(">f8"))
    Path("odd.raw").write_bytes(b"x" + array.tobytes())
    assert (
        dlt("load", "m.h5", "--mmap", "--cast", "cast=f16", "--json").json["mapped_nbytes"] == 65536
    )
    loaded = dltensor.load("m.h5", mmap=True, cast={"cast": "f16"})
    assert all(loaded[name].equals(tensor) for name, tensor in tensors.items())
    for path, more in (
        ("z.npz", {}),
        ("big.npy", {}),
        ("odd.raw", {"raw": "f64:8192", "raw_offset": 1}),
    ):
        (tensor,) = dltensor.load(path, mmap=True, **more).values()
        assert tensor.equals(array)
        assert tensor.data_ptr % 8 == 0


def test_verify_compares_the_checksum_that_a_mapping_skips(refused):
    dltensor.save("m.npz", {"a": np.ones(1 << 16)})
    flip_byte("m.npz", 100_000)
    assert "CRC" in refused("damaged", "load", "m.npz", "--mmap", "--verify")
    assert "on cpu" in refused("usage", "load", "m.npz", "--mmap", "--device", "cpu_shared")


def test_a_write_to_part_of_a_kept_model_reaches_nothing_else():
    np.save("m.npy", np.ones((4, 4)))
    dltensor.load("m.npy", keep=(name := f"test-{os.getpid()}"))
    try:
        with pytest.raises(dltensor.ExistsError):
            dltensor.load("m.npy", keep=name)
        with dltensor.open(f"shm://{name}") as file:
            rows = file["m"][:2]
            rows *= 2
            assert (rows.sum(), file["m"][...].sum()) == (16, 16)
    finally:
        assert dltensor.free(name) > 128


@pytest.mark.parametrize("suffix", ["safetensors", "pt"])
def test_single_rows(suffix):
    array = random_bits("bfloat16", (9, 5))
    dltensor.save(f"m.{suffix}", {"m": array, "v": array[:, 0]})
    with dltensor.open(f"m.{suffix}") as file:
        tensor = file["m"]
        for index in (
            0,
            -1,
            np.int64(3),
            slice(2, 4),
            slice(-2, None),
            slice(3, 3),
            slice(0, 5, 2),
        ):
            assert_same_bits(tensor[index], array[index])
        assert_same_bits(file["v"][3], array[3, 0, ...])
        with pytest.raises(IndexError):
            tensor[9]
        with open(f"m.{suffix}", "ab") as changed:
            changed.write(b"x")
        with pytest.raises(dltensor.IoError, match="changed"):
            tensor[0]
    with pytest.raises(dltensor.UsageError, match="closed"):
        tensor[0]


def test_dask_reads_a_lazy_tensor():
    dask_array = pytest.importorskip("dask.array")
    np.save("m.npy", array := np.arange(600, dtype="f4").reshape(20, 30))
    with dltensor.open("m.npy") as file:
        for chunks in ("auto", (7, 11)):
            blocks = dask_array.from_array(file["m"], chunks=chunks)
            assert (blocks.T + 1).sum(axis=1).compute().tolist() == (array.T + 1).sum(1).tolist()
