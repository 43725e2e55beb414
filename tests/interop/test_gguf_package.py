"""The gguf package reads what we write, and we read what it writes."""

import argparse
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.formats.builtin.gguf import header, writer
from dltensor.model.dtype import BLOCKS
from helpers import assert_holds, assert_same_bits, random_bits, read_all

gguf = pytest.importorskip("gguf")
Type, Value = gguf.GGMLQuantizationType, gguf.GGUFValueType
WEIGHTS = np.random.default_rng(0).standard_normal((40, 256), np.float32) * np.float32(0.02)
UNKNOWN_TO_IT = {"q2_0"} - {kind.name.lower() for kind in Type}
PLAIN = ("float16", "float32", "float64", "int8", "int16", "int32", "int64")


def write(path, tensors, prepare=lambda writer: None, **options):
    """A tensor is an array, or bytes in an array and their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    for name, tensor in tensors.items():
        values, raw_dtype = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, values, raw_dtype=raw_dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_a_tokenizer(writer):
    writer.add_custom_alignment(64)
    writer.add_block_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_token_list([b"<s>", "▁é".encode(), b"\xe2\x82"])
    writer.add_token_scores([0.0, -1.1, -2.2])
    writer.add_token_types([3, 1, 6])
    writer.add_precompiled_charsmap(b"\x00\xff")
    writer.add_add_bos_token(True)


def test_our_tables_agree():
    for type_id, dtype in header.DTYPE_OF.items():
        if dtype.name in UNKNOWN_TO_IT:
            continue
        if dtype != "q8_1":  # the package still has the size from before its scales were float16
            assert gguf.GGML_QUANT_SIZES[Type(type_id)] == (dtype.block_size, dtype.itemsize)
        assert dtype not in BLOCKS or Type(type_id).name == dtype.name.upper()
    for name, (number, *_) in writer._FILE_TYPES.items():
        if name in UNKNOWN_TO_IT:
            continue
        short = name.upper().replace("FLOAT", "F").replace("IQ2_S", "IQ2_M")  # the mix made of it
        assert f"_{short}" in gguf.LlamaFileType(number).name


@pytest.mark.parametrize(
    "name", sorted({t.name for t in BLOCKS} - {"q1_0", "q2_0", "q8_1", "q8_k"})
)
def test_dequantizing_gives_the_same_bits(name):
    kind = Type[name.upper()]
    raw = random_bits("uint8", gguf.quant_shape_to_byte_shape((150, 512), kind))
    write("a.gguf", {"w": (raw, kind)})
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(raw, kind)
    found = read_all("a.gguf")["w"]
    for values in (found, expected):
        values[np.isnan(values)] = np.nan
    assert_same_bits(found, expected)


@pytest.mark.parametrize("source", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_quantizing_gives_the_same_bytes(name, source):
    ties = np.random.default_rng(0).integers(-254, 255, WEIGHTS.shape) / 2
    values = np.vstack([WEIGHTS, WEIGHTS * 1e-5, ties, ties // 16, ties * 0]).astype(source)
    dltensor.save("a.safetensors", {"w": values})
    dltensor.convert("a.safetensors", "a.gguf", dtype=name)
    (tensor,) = gguf.GGUFReader("a.gguf").tensors
    assert tensor.tensor_type == Type[name.upper()]
    assert_same_bits(tensor.data, gguf.quantize(values.astype("f4"), tensor.tensor_type))


def test_it_reads_our_tensors_and_metadata():
    tensors = {name: random_bits(name, (2, 3, 5)) for name in (*PLAIN, "bfloat16")}
    meta = {"name": "größe", "layers": 3, "scale": 0.5, "tags": ["a", "b"], "ids": [1, -2]}
    dltensor.save("a.gguf", tensors, metadata=meta | {"general.alignment": 128})
    reader = gguf.GGUFReader("a.gguf")
    assert {key: reader.fields[key].contents() for key in meta} == meta
    assert reader.fields["layers"].types == [Value.UINT32]
    assert reader.tensors[-1].tensor_type == Type.BF16
    for tensor, (name, values) in zip(reader.tensors, tensors.items(), strict=True):
        assert (tensor.name, tensor.data_offset % 128) == (name, 0)
        assert_same_bits(
            tensor.data.view(values.dtype) if name not in PLAIN else tensor.data, values
        )


def test_a_copy_of_its_file_has_the_same_bytes():
    tensors = {name: random_bits(name, (3, 5)) for name in PLAIN}
    write("a.gguf", tensors | {"k": (random_bits("uint8", (3, 288)), Type.Q4_K)}, add_a_tokenizer)
    assert dltensor.convert("a.gguf", "b.gguf").changes == []
    assert Path("b.gguf").read_bytes() == Path("a.gguf").read_bytes()


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_its_splits(small_first_shard):
    tensors = {f"blk.{at}": WEIGHTS[at, : at + 1] for at in range(5)}
    options = {"split_max_tensors": 2, "small_first_shard": small_first_shard}
    write("m.gguf", tensors, lambda writer: writer.add_custom_alignment(512), **options)
    for part in Path().glob("m-*"):
        assert_holds(part, tensors)


def quantized(*kinds):
    tensors = {kind.name: (gguf.quantize(WEIGHTS, kind), kind) for kind in kinds}
    return tensors, {name: gguf.dequantize(*tensor) for name, tensor in tensors.items()}


def assert_has_the_values(path, expected):
    for name, values in read_all(path).items():
        assert_same_bits(values.astype("f4"), expected[name])


def test_big_endian_from_its_writer():
    tensors, expected = quantized(Type.Q8_0, Type.Q5_1, Type.BF16, Type.F16, Type.MXFP4)
    write("a.gguf", tensors, add_a_tokenizer, endianess=gguf.GGUFEndian.BIG)
    assert_has_the_values("a.gguf", expected)


def test_big_endian_from_its_converter(monkeypatch):
    converter = pytest.importorskip("gguf.scripts.gguf_convert_endian")
    tensors, expected = quantized(Type.Q8_0, Type.Q4_0, Type.BF16, Type.F16, Type.MXFP4)
    for kind, start, stop in ((Type.Q4_K, 0, 4), (Type.Q6_K, 208, 210)):
        raw = random_bits("uint8", (40, gguf.GGML_QUANT_SIZES[kind][1]))
        raw[:, start:stop] = WEIGHTS[:, : (stop - start) // 2].astype("f2").view("u1")
        tensors[kind.name], expected[kind.name] = (raw, kind), gguf.dequantize(raw, kind)
    write("a.gguf", tensors, add_a_tokenizer)
    little = Path("a.gguf").read_bytes()
    monkeypatch.setattr("builtins.input", lambda prompt: "YES")
    arguments = argparse.Namespace(order="big", dry_run=False)
    converter.convert_byteorder(gguf.GGUFReader("a.gguf", "r+"), arguments)
    assert Path("a.gguf").read_bytes() != little
    assert_has_the_values("a.gguf", expected)
    dltensor.convert("a.gguf", "b.gguf")
    assert Path("b.gguf").read_bytes() == little
