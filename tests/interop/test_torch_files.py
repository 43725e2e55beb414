import numpy as np
import pytest

import dltensor
from dltensor.formats.registry import FORMATS
from helpers import random_bits, read_all

torch = pytest.importorskip("torch")
official = pytest.importorskip("safetensors.torch")

NAMES = sorted(t.name for t in FORMATS["safetensors"].dtypes if t.bits >= 8)


def raw(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def test_safetensors_reads_ours_and_we_read_its():
    tensors = {name: random_bits(name, (3, 5)) for name in NAMES}
    dltensor.save("ours.safetensors", tensors)
    loaded = official.load_file("ours.safetensors")
    official.save_file(loaded, "theirs.safetensors")
    again = read_all("theirs.safetensors")
    for name, values in tensors.items():
        assert loaded[name].dtype == getattr(torch, name)
        assert raw(loaded[name]) == again[name].tobytes() == values.tobytes()


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_casts_equal_torchs(name):
    values = random_bits("float32", (1 << 20,))
    values = values[~np.isnan(values)]
    dltensor.save("in.safetensors", {"w": values})
    dltensor.convert("in.safetensors", "out.safetensors", dtype=name, overflow="allow")
    expected = torch.from_numpy(values).to(getattr(torch, name))
    assert raw(official.load_file("out.safetensors")["w"]) == raw(expected)
