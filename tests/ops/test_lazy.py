"""Python as the recipe language: lazy edits, saving from an iterable, and the reports."""

import inspect
import pickle
import re
import weakref

import numpy as np
import pytest

import dltensor
from dltensor.formats.registry import FORMATS
from helpers import assert_holds, assert_same_bits, numpy_dtype

Q, K = np.arange(24, dtype="f4").reshape(4, 6), -np.arange(12, dtype="f4").reshape(2, 6)


@pytest.fixture
def file():
    dltensor.save("in.h5", {"q": Q, "k": K}, metadata={"note": "n"})
    with dltensor.open("in.h5") as opened:
        yield opened


@pytest.mark.usefixtures("tiny_boxes")
def test_edits_compose_as_numpys_do(file):
    q, k = file["q"], file["k"]
    pairs = {
        "joined": (dltensor.concatenate([q, k, Q[:1]]), np.concatenate([Q, K, Q[:1]])),
        "stacked": (dltensor.stack([q, q.lazy[::-1]], axis=-1), np.stack([Q, Q[::-1]], -1)),
        "cut": (q.lazy[1:, None].T.astype("bf16"), Q[1:, None].T.astype(numpy_dtype("bfloat16"))),
        "empty": (q.lazy[:0], Q[:0]),
        "turned": (
            q.reshape(2, -1, 3).transpose((1, 0, 2)),
            Q.reshape(2, -1, 3).transpose(1, 0, 2),
        ),
        "mapped": (dltensor.map_blocks(lambda a, b: a > -b, q.lazy[:2], k), Q[:2] > -K),
        "typed": (dltensor.map_blocks(np.sqrt, q, dtype="f16"), np.sqrt(Q).astype("f2")),
    }
    for lazy, want in pairs.values():
        assert (lazy.shape, lazy.ndim, lazy.dtype) == (want.shape, want.ndim, want.dtype)
    dltensor.save("out.safetensors", {name: lazy for name, (lazy, _) in pairs.items()})
    assert_holds("out.safetensors", {name: want for name, (_, want) in pairs.items()})
    assert_same_bits(pickle.loads(pickle.dumps(pairs["joined"][0]))[3:5], pairs["joined"][1][3:5])


def test_edits_that_cannot_be_are_refused(file):
    q, k = file["q"], file["k"]
    with pytest.raises(dltensor.UsageError, match='"q" is float32 4x6, and "k" is float32 2x6'):
        dltensor.concatenate([q, k], axis=1)
    with pytest.raises(dltensor.UsageError, match="elementwise"):
        dltensor.map_blocks(lambda block: block.sum(axis=0), q)[...]
    with pytest.raises(dltensor.CastOverflowError):
        q.astype("int4")[...]
    with pytest.raises(IndexError):
        q.lazy[4]


def test_rows_are_gathered(file):
    for rows in ([3, 0, 1, 3, -1], np.array([[1], [2]]), [], np.array([True, False, True, True])):
        assert_same_bits(file["q"][rows], Q[rows])
    assert_same_bits(file["q"][[2, 0], 1:3], Q[[2, 0], 1:3])
    assert_same_bits(np.from_dlpack(file["k"]), K)
    with pytest.raises(IndexError, match="4 is out of range"):
        file["q"][[0, 4]]


SEVERAL = [row for row in FORMATS.values() if row.dtypes and not row.one_tensor]


@pytest.mark.parametrize("row", SEVERAL, ids=lambda row: row.name)
def test_an_iterable_is_held_one_tensor_at_a_time(row):
    if row.name in ("parquet", "arrow"):
        pytest.importorskip("pyarrow")
    made = []

    def make(number):
        assert all(earlier() is None for earlier in made)
        made.append(weakref.ref(values := Q + number))
        return values

    dltensor.save(path := f"out{row.usual_suffix}", ((f"t{n}", make(n)) for n in range(3)))
    assert_holds(path, {f"t{n}": Q + n for n in range(3)})


def test_an_iterable_is_not_started_if_the_output_is_taken(file):
    with pytest.raises(dltensor.ExistsError):
        dltensor.save("in.h5", (pytest.fail("it was started") for _ in "x"))
    with pytest.raises(dltensor.CollisionError):
        dltensor.save("out.h5", [("a", Q), ("a", K)])


def test_reports_from_python(file):
    assert dltensor.inspect("in.h5", stats=True).stats["k"].moments.mean == pytest.approx(-5.5)
    assert dltensor.diff("in.h5", {"q": Q, "k": file["k"]}).same
    assert dltensor.diff(Q, file["q"]).same
    assert [
        repr(report) for report in (dltensor.check("in.h5"), dltensor.diff({"q": Q + 1}, file))
    ] == [
        "<CheckReport 'in.h5': ok, 0 warnings>",
        "<DiffReport not the same: 1 compared, 1 different, 1 only_in_b>",
    ]
    assert repr(dltensor.inspect("in.h5")) == "<Inspection 'in.h5': hdf5, 2 tensors, 36 values>"
    assert "would write 'o.pt': torch, 2 tensors" in repr(
        dltensor.convert("in.h5", "o.pt", dry_run=True)
    )


def test_every_public_keyword_is_described():
    for function in filter(inspect.isfunction, (getattr(dltensor, n) for n in dltensor.__all__)):
        parameters = inspect.signature(function).parameters.values()
        for keyword in (p for p in parameters if p.default is not p.empty):
            assert re.search(rf"\b{keyword.name}(:|`)", function.__doc__), (function, keyword)
            assert keyword.annotation != "Any", (function, keyword)
