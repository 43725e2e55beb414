"""PyTorch files laid out by hand, so that these tests need no torch."""

import collections
import contextlib
import io
import pickle
import random
import struct
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.files.filesystem import FileSystem
from dltensor.files.source import LocalFile, MemorySource, Source
from dltensor.formats.base import Input, ReadOptions
from dltensor.formats.registry import FORMATS
from dltensor.formats.shared.pickles.parser import Ledger, Unpickler
from dltensor.formats.shared.pickles.storages import Storage
from helpers import assert_holds, flip_byte, kinds, random_bits, read_all, run_python

VALUES = np.arange(24, dtype="f4")
LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


class Named:
    def __init__(self, name):
        self.name = name


class Made:
    def __init__(self, name, *args, state=None):
        self.name, self.args, self.state = name, args, state


class Id:
    def __init__(self, value):
        self.value = value


class Pickler(pickle._Pickler):
    """Spells globals and calls that exist nowhere."""

    def persistent_id(self, node):
        return node.value if isinstance(node, Id) else None

    def save(self, node, save_persistent_id=True):
        if not isinstance(node, Named | Made) or id(node) in self.memo:
            return super().save(node, save_persistent_id)
        self.write(b"c%s\n" % "\n".join(node.name.rsplit(".", 1)).encode())
        if isinstance(node, Made):
            self.save(node.args)
            self.write(pickle.REDUCE)
            self.memoize(node)
            if node.state is not None:
                self.save(node.state)
                self.write(pickle.BUILD)
        return None


def dumps(*roots, protocol=2):
    out = io.BytesIO()
    for root in roots:
        Pickler(out, protocol).dump(root)
    return out.getvalue()


def tensor(shape=(24,), strides=(1,), offset=0, key="0", count=24, view=(), flags=()):
    storage = Id(("storage", Named("torch.FloatStorage"), key, "cuda:0", count, *view))
    args = (storage, offset, shape, strides, False, collections.OrderedDict(), *flags)
    return Made("torch._utils._rebuild_tensor_v2", *args)


def module(parameters, modules=None, **attributes):
    tables = {"_parameters": parameters, "_buffers": {}, "_modules": modules or {}}
    return Made("models.Net", state=tables | attributes)


def write_zip(root, storages=None, folder="m/", method=zipfile.ZIP_STORED, more=None):
    members = {"data.pkl": root if isinstance(root, bytes) else dumps(root), "version": b"3\n"}
    members |= {f"data/{key}": bytes(v) for key, v in (storages or {"0": VALUES.data}).items()}
    with zipfile.ZipFile("m.pt", "w", method, compresslevel=1) as archive:
        for name, data in ({folder + k: v for k, v in members.items()} | (more or {})).items():
            archive.writestr(name, data)
    return "m.pt"


def legacy_bytes(root, protocol=2):
    head = dumps(LEGACY_MAGIC, 1001, {}, root, ["0"], protocol=protocol)
    return head + struct.pack("<q", 24) + VALUES.tobytes()


def tar_bytes():
    kind = Named("torch.FloatStorage")
    members = {
        "sys_info": dumps({}),
        "pickle": dumps({"t": Id("7")}),
        "tensors": dumps(1, (7, 6, Named("torch.FloatTensor")))
        + struct.pack("<2i5q", 2, 0, 2, 3, 1, 2, 1),
        "storages": dumps(1, (5, "cpu", kind))
        + struct.pack("<q", 24)
        + VALUES.tobytes()
        + dumps([(6, 5, 4, 10)]),
    }
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


class Counted(Source):
    def __init__(self, path, reads):
        self._file, self._reads = LocalFile(path), reads
        self.name, self.size = path, self._file.size

    def read_into(self, offset, out):
        self._reads.append(len(out))
        self._file.read_into(offset, out)


class Afar(FileSystem):
    """Local files that do not look it, with the size of each read noted."""

    exists = is_folder = names = None

    def __init__(self):
        self.reads = []

    def open(self, path):
        return Counted(path, self.reads)


def contents_of(path, place=None):
    file = Input(path, contextlib.ExitStack(), ReadOptions(), place or Afar())
    return FORMATS["torch"].read(file)


def test_a_training_checkpoint_gives_tensors_metadata_and_wrappers():
    root = {
        "model": {"fc.weight": tensor((4, 6), (6, 1))},
        "optimizer": {"state": {0: {"step": tensor((), (), 3)}}, "groups": [{"betas": (0.9, 1.0)}]},
        "epoch": 7,
        "loss": np.float32(0.25),
        "seed": 1 << 80,
        "args": Made("argparse.Namespace", state={"lr": 0.1, "out": Path("/a/b"), "_x": 1}),
        "history": [0.5] * 500,
        "vocabulary": {f"word{number}": number for number in range(2000)},
    }
    path = write_zip(root)
    step = np.array(3, "f4")
    assert_holds(path, {"model.fc.weight": VALUES.reshape(4, 6), "optimizer.state.0.step": step})
    contents = contents_of(path)
    assert contents.flat_metadata() == {
        "optimizer.groups.0.betas": [0.9, 1.0],
        "epoch": 7,
        "loss": 0.25,
        "seed": str(1 << 80),
        "args.lr": 0.1,
        "args.out": "/a/b",
    }
    assert contents.others == [
        ("history", "list of 500 items"),
        ("vocabulary", "dict of 2,000 items"),
    ]
    assert "model." in contents.wrappers
    assert not contents_of(write_zip({"model.fc.weight": tensor()})).wrappers


def test_nothing_is_imported_or_called():
    root = {"w": tensor(), "trap": Made("os.mkdir", "ran"), "text": Made("this.s")}
    contents = contents_of(write_zip(root))
    assert contents.foreign_globals == ["os.mkdir", "this.s"]
    assert contents.others[0] == ("trap", "object made by os.mkdir")
    assert_holds("m.pt", {"w": VALUES})
    assert not Path("ran").exists()


def test_listing_does_not_import_numpy():
    write_zip({"t": tensor((6, 4), (1, 6)), "s": tensor((3,), (2,)), "n": np.float64(1)})
    code = "import dltensor, sys; print(len(dltensor.open('m.pt')), 'numpy' in sys.modules)"
    assert run_python(code) == "2 False"


def test_a_module_gives_its_state_dict_and_lists_its_other_tensors():
    layer = module({"w": Made("torch._utils._rebuild_parameter", tensor(), True, {}), "b": None})
    root = module({}, {"a": layer, "b": layer}, mask=tensor((2,)), again=layer)
    layer.state["parent"] = root
    contents = contents_of(write_zip({"ema": root}))
    assert list(contents.entries) == ["ema.a.w", "ema.b.w"]
    assert contents.others == [("ema.mask", "tensor that is not in the state dict")]
    assert (contents.wrappers, contents.flat_metadata()) == (["ema."], {})


def test_a_wrapper_subclass_is_unreadable_but_its_parts_are_read(refused):
    kind, rebuild = Named("a.Sharded"), Named("torch._utils._rebuild_wrapper_subclass")
    args = (kind, Named("torch.float32"), (48,), (1,), 0, None, None, False)
    state = (None, {"_local": tensor()})
    write_zip({"w": Made("torch._tensor._rebuild_from_type_v2", rebuild, kind, args, state)})
    assert '"w": only its class' in refused("unsupported", "convert", "m.pt", "out.npz")
    dltensor.convert("m.pt", "out.npz", exclude="w")
    assert_holds("out.npz", {"w._local": VALUES})


def test_colliding_names_lose_no_tensor():
    a, b, c = (tensor((1,), offset=at) for at in range(3))
    write_zip({"x.1": a, "x": {1: b}, "x.1#2": c})
    assert_holds("m.pt", {"x.1": VALUES[:1], "x.1#3": VALUES[1:2], "x.1#2": VALUES[2:3]})


def test_cycles_end_in_a_result():
    loop = [tensor()]
    loop.append(loop)
    peers = [Made("a.Peer", state={"w": tensor()}) for _ in range(30)]
    for peer in peers:
        peer.state |= {f"p{at}": other for at, other in enumerate(peers)}
    assert len(read_all(write_zip({"loop": loop, "peer": peers[0]}))) == 31


def doubled(leaf, times):
    for _ in range(times):
        leaf = (leaf, leaf)
    return leaf


def test_shared_containers_cannot_multiply_without_end(refused):
    assert len(read_all(write_zip({"w": tensor(), doubled(0, 1): doubled(1, 90)}))) == 1
    assert "of this size" in refused("limit", "inspect", write_zip(doubled(tensor(), 90)))


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        pytest.param(b"N" + b"\x85" * 100_000, "limit", id="deep nesting"),
        pytest.param(b"}N" + b"\x85" * 100_000 + b"Ns", None, id="deep key"),
        pytest.param(b"}N" + b"2\x86" * 150 + b"Ns", None, id="key of 2^150 leaves"),
        pytest.param(b"Nr\xff\xff\xff\xff", None, id="huge memo index"),
        pytest.param(b"\x8b\x00\x00\x01\x00" + b"\x7f" * 65536, None, id="huge integer"),
        pytest.param(b"L" + b"9" * 100_000 + b"\n", "limit", id="huge decimal"),
        pytest.param(b"\x8e" + b"\xff" * 8, "truncated", id="huge length"),
        pytest.param(b"N" * 2_000_000, "limit", id="deflated flood"),
        pytest.param(b"h\x05", "damaged", id="unknown memo"),
        pytest.param(b"\xff", "damaged", id="unknown opcode"),
    ],
)
def test_hostile_pickles(dlt, refused, body, kind):
    path = write_zip(b"\x80\x02" + body + b".", method=zipfile.ZIP_DEFLATED)
    assert refused(kind, "inspect", path) if kind else dlt("inspect", path).code == 0


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (tensor(offset=1), 'view ends at element 25, past its storage "0", which has 24'),
        (tensor(key="9"), '"m/data/9", is missing'),
        (tensor((2,), count=30), "too short: it has 96 bytes of 120"),
        (tensor((2,), (-1,), 5), "strides"),
        (tensor((2, 2)), "strides"),
        (tensor((doubled(1, 90),)), "shape"),
    ],
)
def test_a_bad_view_is_named(refused, node, words):
    message = refused("damaged", "inspect", write_zip({"w": node}))
    assert '"w"' in message
    assert words in message


def test_a_vast_expansion_is_listed_but_not_read(refused):
    write_zip({"w": tensor((1 << 50,), (0,))})
    assert contents_of("m.pt").entries["w"].shape == (1 << 50,)
    with pytest.raises(dltensor.LimitError, match="repeats 1 stored"):
        dltensor.open("m.pt")["w"][:1]


def test_big_endian_and_negated():
    root = {"n": tensor((3,), (2,), flags=[{"neg": True}]), "w": tensor()}
    write_zip(root, {"0": VALUES.astype(">f4").tobytes()}, more={"m/byteorder": "big"})
    assert_holds("m.pt", {"n": -VALUES[:6:2], "w": VALUES})


@pytest.mark.usefixtures("tiny_boxes")
def test_a_rezipped_folder():
    litter = {"__MACOSX/a/m/._data.pkl": "x", "a/m/.DS_Store": "x", "a/notes.txt": "x"}
    root = {"t": tensor((6, 4), (1, 6)), "r": tensor((5, 3), (0, 7), 2)}
    write_zip(root, folder="a/m/", method=zipfile.ZIP_DEFLATED, more=litter)
    assert_holds("m.pt", {"t": VALUES.reshape(4, 6).T, "r": np.tile(VALUES[2:17:7], (5, 1))})
    assert contents_of("m.pt").others == [("a/notes.txt", "file")]


def test_a_zip_of_two_checkpoints_is_refused(refused):
    path = write_zip({}, more={"n/data.pkl": dumps({})})
    assert "several checkpoints" in refused("unsupported", "inspect", path)


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_views_share_one_checksum_and_a_tiny_one_reads_little(method):
    values, step = random_bits("float32", (1 << 20,)), 1 << 14
    root = [tensor((step,), offset=at, count=values.size) for at in range(0, values.size, step)]
    place = Afar()
    entries = contents_of(write_zip(root, {"0": values.data}, method=method), place).entries
    assert len(place.reads) < 20
    place.reads.clear()
    entries["0"].data.read_all()
    assert sum(place.reads) < values.nbytes / 16
    for number, entry in enumerate(entries.values()):
        assert entry.data.read_all().tobytes() == values[number * step :][:step].tobytes()
        assert entry.data.checksum == "crc32"
    assert sum(place.reads) < 2.1 * values.nbytes

    flip_byte("m.pt", values.nbytes // 2)
    with pytest.raises(dltensor.DamagedError):
        dltensor.convert("m.pt", "out.safetensors")
    write_zip(root[:1], {"0": values.data})
    assert contents_of("m.pt").entries["0"].data.checksum is None


def test_an_archive_knows_which_checksums_are_left():
    write_zip({"w": tensor()}, {"0": VALUES.data, "spare": b"abc"})
    file = Input("m.pt", contextlib.ExitStack(), ReadOptions())
    archive = file.archive
    FORMATS["torch"].read(file).entries["w"].data.read_all()
    assert [info.filename for info in archive.unchecked()] == ["m/version", "m/data/spare"]


def test_a_changed_pickle_fails_its_checksum(refused):
    write_zip({"weight": tensor()})
    flip_byte("m.pt", Path("m.pt").read_bytes().index(b"weight"))
    assert "CRC-32" in refused("damaged", "inspect", "m.pt")


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_the_stream_layout(protocol):
    root = {"w": tensor(view=[None]), "v": tensor((2,), offset=1, view=[("v", 10, 5)])}
    Path("old").write_bytes(legacy_bytes(root, protocol))
    assert_holds("old", {"w": VALUES, "v": VALUES[11:13]})


def test_the_tar_layout():
    Path("old").write_bytes(tar_bytes())
    assert_holds("old", {"t": VALUES[5:11].reshape(3, 2).T})


@pytest.mark.parametrize("protocol", range(6))
def test_a_bare_pickle_of_numpy_arrays(protocol):
    arrays = {
        "small": random_bits("int16", (2, 3)),
        "large": random_bits("float32", (300, 400)),
        "fortran": np.asfortranarray(random_bits("complex64", (20, 30))),
        "mixed": random_bits("uint8", (3, 4, 5)).transpose(1, 0, 2),
        "bfloat16": random_bits("bfloat16", (4,)),
        "empty": np.ones((0, 2)),
        "lone": np.array(True),
    }
    more = {"big": VALUES.astype(">f4"), "ragged": np.array([VALUES, 1], object)}
    Path("a.pt").write_bytes(pickle.dumps(arrays | more | {"s": np.array(["a"])}, protocol))
    assert_holds("a.pt", arrays | {"big": VALUES, "ragged.0": VALUES})
    with dltensor.open("a.pt") as file:
        assert file["large"][250, 7].tobytes() == arrays["large"][250, 7].tobytes()
        assert file.others == [("s", "numpy array of strings")]


def test_a_big_array_in_the_pickle_is_read_only_when_asked_for():
    place, values = Afar(), np.full(17 << 20, 7, "u1")
    entry = contents_of(write_zip({"a": values, "w": tensor()}), place).entries["a"]
    assert sum(place.reads) < 1 << 18
    assert np.array_equal(entry.data.read_all(), values)
    flip_byte("m.pt", 1 << 20)
    with pytest.raises(dltensor.DamagedError, match="CRC-32"):
        read_all("m.pt")


def test_pickles_in_a_row_are_a_list():
    Path("two.pt").write_bytes(legacy_bytes(tensor(view=[None])) + pickle.dumps(VALUES[:2]) + b"?")
    assert_holds("two.pt", {"0": VALUES, "1": VALUES[:2]})
    assert contents_of("two.pt").others == [("two.pt", "1 bytes after the last pickle")]


@pytest.mark.parametrize("layout", ["stream", "tar"])
def test_old_layouts_cut_and_altered(layout):
    root = {"w": tensor((2, 3), (1, 4), view=[None]), "a": VALUES, "m": module({"x": 1})}
    whole = legacy_bytes(root) if layout == "stream" else tar_bytes().rstrip(b"\0")
    for length in range(1, len(whole), 1 + len(whole) // 150):
        Path("x.pt").write_bytes(whole[:length])
        with pytest.raises(dltensor.DltError) as refusal:
            read_all("x.pt")
        assert refusal.value.kind == "truncated" or length < 512
    chance, places = random.Random(0), [at for at, byte in enumerate(whole) if byte]
    for _ in range(300):
        altered = bytearray(whole)
        altered[chance.choice(places)] = chance.randrange(256)
        Path("x.pt").write_bytes(altered)
        with contextlib.suppress(dltensor.DltError):
            read_all("x.pt")


@pytest.mark.usefixtures("tiny_boxes")
def test_writing_keeps_ties_and_aligns_storages():
    weight = random_bits("float32", (30, 20))
    tensors = {"a": weight, "b": weight, "odd": random_bits("float4_e2m1fn", (7, 50))}
    assert not kinds(dltensor.save("one.pt", tensors, threads=1))
    dltensor.save("two.pt", tensors, threads=3)
    assert_holds("one.pt", tensors)
    raw = Path("one.pt").read_bytes()
    assert raw == Path("two.pt").read_bytes()
    assert (raw.count(weight.tobytes()), raw.index(weight.tobytes()) % 64) == (1, 0)
    assert kinds(dltensor.convert("one.pt", "out.h5")) == []
    assert ("untied", "b") in kinds(dltensor.convert("one.pt", "out.npz"))


def test_four_bit_values_must_pair_up():
    with pytest.raises(dltensor.UnsupportedError, match='"x".*pairs.*--reshape'):
        dltensor.save("x.pt", {"x": random_bits("float4_e2m1fn", (2, 3))})


@pytest.mark.parametrize("first", [0, 1, 300])
def test_memo_indexes_may_skip_and_repeat(first):
    def put(index):
        return b"r" + (first + index).to_bytes(4, "little")

    def get(index):
        return b"j" + (first + index).to_bytes(4, "little")

    puts = b"(K\x01" + put(2) + b"K\x02" + put(0) + b"K\x03" + put(1) + b"K\x04" + put(2)
    body = puts + b"K\x05" + put(0) + get(0) + get(1) + get(2) + b"l." + bytes(200)
    reader = Unpickler(Storage(MemorySource(memoryview(body), "m.pkl")), Ledger(0))
    assert reader.load() == [1, 2, 3, 4, 5, 5, 3, 4]
