"""Blocks with labels, quotes and gaps: parsed at once, they give what line by line gives."""

import random
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.formats.builtin.csv import body, reader
from dltensor.formats.shared.text import parsing
from dltensor.kernels import native
from helpers import assert_same_bits

pytestmark = pytest.mark.skipif(native.chosen() == "numpy", reason="the shortcut is in C")

ODD_CELLS = [
    *("", " ", "NA", "nan", "TRUE", "x", "Total", "a", "#N/A", "#c", "2 # r", "5%", "1_0", "é"),
    *('"a,b"', '"a""b"', '""', '" 1"', '"1" ', ' "1"', '"1,5"', '"a\nb"', 'a"b', '"a"b', "a b"),
    *("1,5", "1.234", "1e999", "9007199254740993", "-0", "1.#IND", "2.#IND", "2020-01-01"),
]


def outcome():
    try:
        with dltensor.open("t.csv") as file:
            values = file["t"][...]
            return values.dtype, values.shape, values.tobytes(), file.others
    except dltensor.DltError as error:
        return str(error)


@pytest.mark.parametrize(
    "text",
    [
        ",a,b\nrow0,1.5,\nrow1,-2,4\n",
        '"","a","b"\n"1",1.5,NA\n"2",-2,4\n',
        '"";"a";"b"\n"x; ""y""";1,5;NA\n"é";-2;4\n',
        'a,b\n"1.5","NA"\n"-2","4"',
        "the 1.5 nan\nof -2 4\n",
    ],
)
def test_the_usual_tables_are_not_cut_line_by_line(text, monkeypatch):
    monkeypatch.delattr(body.Body, "_take_records")
    Path("t.csv").write_bytes(text.encode())
    with dltensor.open("t.csv") as file:
        assert_same_bits(file["t"][...], np.array([[1.5, np.nan], [-2, 4]]))


def test_both_ways_agree(monkeypatch):
    monkeypatch.setitem(reader._ENOUGH_ROWS, 0, 4)
    monkeypatch.setattr(parsing, "BLOCK_BYTES", 32)
    for seed in range(120):
        chance = random.Random(seed)
        width, delimiter, odd = (
            chance.randint(1, 3),
            chance.choice(",,;\t "),
            chance.choice(ODD_CELLS),
        )
        columns = chance.choices(["{}", "r{}", '"r{}"', "{}.25", '"{}.5"'], k=width)
        rows = [["a", "b", "c"][:width]] + [[c.format(n) for c in columns] for n in range(12)]
        chance.choice(rows[5:])[chance.randrange(width)] = odd
        rows.insert(9, chance.choice([rows[0], rows[1], [""] * width, [odd] * width]))
        Path("t.csv").write_bytes("\n".join(map(delimiter.join, rows)).encode())
        at_once = outcome()
        with monkeypatch.context() as patch:
            patch.setattr(body, "mixed_rows", lambda *_: None)
            assert outcome() == at_once, rows
