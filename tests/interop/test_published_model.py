"""A published model, straight from the Hugging Face cache. Set DLT_TEST_HUB=1 to download it."""

import os

import h5py
import numpy as np
import pytest

from helpers import assert_same_bits

if not os.environ.get("DLT_TEST_HUB"):
    pytest.skip("needs the network; set DLT_TEST_HUB=1", allow_module_level=True)

import huggingface_hub
import safetensors.numpy
import safetensors.torch
import torch


@pytest.fixture(scope="module")
def model():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return huggingface_hub.hf_hub_download(name, "model.safetensors")


def test_each_library_reads_its_stop_on_the_way_round(model, dlt, mxnet):
    expected = safetensors.numpy.load_file(model)
    assert "encoder.layer.[0-5].output.dense.weight" in dlt("inspect", os.path.dirname(model)).out
    stops = [model, "m.h5", "m.npz", "m.params", "m.safetensors"]
    for at in range(4):
        assert dlt("convert", *stops[at : at + 2]).code == 0
    mxnet("np.savez('seen.npz', **{k: v.asnumpy() for k, v in mx.nd.load('m.params').items()})")
    with h5py.File("m.h5") as hdf5, np.load("m.npz") as npz, np.load("seen.npz") as params:
        for stop in (hdf5, npz, params, safetensors.numpy.load_file("m.safetensors")):
            assert set(stop) == set(expected)
            for name, values in expected.items():
                assert_same_bits(stop[name], values)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_casts_equal_torchs(model, dlt, name):
    assert dlt("convert", model, "m.safetensors", "--dtype", name).code == 0
    found = safetensors.torch.load_file("m.safetensors")
    for key, tensor in safetensors.torch.load_file(model).items():
        expected = tensor.to(getattr(torch, name)) if tensor.is_floating_point() else tensor
        assert torch.equal(found[key].view(torch.uint8), expected.view(torch.uint8))
