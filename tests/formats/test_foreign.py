"""A file of a format that is not read is refused by its name, and a table is not taken for one."""

import gzip
import json
import sqlite3
import tarfile
import wave
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.formats.foreign import ForeignFormatError

VALUES = np.arange(12, dtype=np.uint8).reshape(3, 4)
OCTAVE = "# name: a\n# type: matrix\n# rows: 1\n# columns: 2\n 1 2\n\n\n"


def image(kind):
    return lambda: pytest.importorskip("PIL.Image").fromarray(VALUES).save("made", kind)


def text(content):
    return lambda: Path("made").write_bytes(content.encode("latin-1"))


def database():
    with closing(sqlite3.connect("made")) as connection:
        connection.execute("create table runs (loss)")


def sound():
    with wave.open("made", "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(VALUES.tobytes())


def stata():
    pytest.importorskip("pandas").DataFrame({"a": [1.5]}).to_stata("made", version=118)


def tar_of_hdf5():
    pytest.importorskip("h5py")
    dltensor.save("w.h5", {"x": VALUES})
    with tarfile.open("made", "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add("w.h5")


MAKERS = [
    *((kind, image(kind)) for kind in ("PNG", "JPEG", "GIF", "BMP")),
    ("Netpbm", image("PPM")),
    ("Netpbm", text("P2\n# grey\n2 2\n255\n1 2\n3 4\n")),
    ("SQLite", database),
    ("WAV", sound),
    ("Stata", stata),
    ("tar archive", tar_of_hdf5),
    ("NIfTI", text("\x5c\x01".ljust(344, "\0") + "n+1\0" + "\0" * 20)),
    ("FITS", text("SIMPLE  =                    T".ljust(2880))),
    ("Octave's text", text("# Created by Octave 9.2.0\n# name: c\n# type: cell\n" + OCTAVE)),
    ("Octave's text", text("# name: z\n# type: complex scalar\n(1,2)\n")),
    ("LIBSVM", text("1 1:0.5 7:2\n-1 2:0.25 3:1\n")),
    ("OBJ mesh", text("# a face\nv 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")),
    ("JSON", text(json.dumps(VALUES.tolist(), indent=1))),
    ("in brackets", text(json.dumps(VALUES.tolist()))),
    ("in brackets", text(str(VALUES))),
]


@pytest.mark.parametrize(("title", "make"), MAKERS, ids=[title for title, _ in MAKERS])
def test_it_is_named_whatever_its_suffix_and_gzipped_too(title, make):
    make()
    data = Path("made").read_bytes()
    for name in ("f", "f.csv", "f.txt.gz", "f.mtx.gz", "f.mat", "f.h5", "f.pt", "f.onnx"):
        for content in (data, gzip.compress(data)):
            Path(name).write_bytes(content)
            with pytest.raises(ForeignFormatError, match=f"{title}.*is not read; ."):
                dltensor.open(name)


@pytest.mark.parametrize(
    ("member", "words"),
    [
        ("xl/workbook.xml", "Excel workbook"),
        ("run/model.safetensors", "holds run/model.safetensors; unzip"),
        ("model/archive_format", "torch.export"),
    ],
)
def test_a_zip_is_named_by_what_it_holds(member, words, refused):
    with zipfile.ZipFile("f.csv", "w") as archive:
        archive.writestr(member, "0")
    assert words in refused("unknown_format", "inspect", "f.csv")


@pytest.mark.parametrize(
    "table",
    [
        *(f"{word}\n1\n2\n" for word in ("P1", "BM", "ID3", "PAR1", "GRIB", "OFF", "ply", "[m]")),
        "# name: survey\n# type: monthly\n1\n2\n",
        "1 9:30 17:00\n2 9:45 16:10\n",
        "v 1\nv 2\n",
    ],
)
def test_a_table_that_starts_like_one_is_read(table):
    Path("t.txt").write_text(table)
    with dltensor.open("t.txt") as file:
        assert file["t"][...].tolist() == [[1], [2]]


@pytest.mark.parametrize("name", ["a.txt", "a.mat"])
def test_octaves_text_of_one_matrix_is_that_table(name):
    Path(name).write_text("# Created by Octave 9.2.0\n" + OCTAVE)
    with dltensor.open(name) as file:
        assert file["a"][...].tolist() == [[1, 2]]


@pytest.mark.parametrize("name", ["a", "a.csv", "a.mat", "a.txt.gz"])
@pytest.mark.parametrize("more", [OCTAVE, "# name: s\n# type: scalar\n7\n"])
def test_octaves_text_of_several_variables_is_not_one_table(name, more):
    data = (OCTAVE + more).encode()
    Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    with pytest.raises(ForeignFormatError, match="Octave's text"):
        dltensor.open(name)


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("a b c d y\nred big old cat 1\nred big old cat 2\n", [1, 2]),
        ("a b c d\n" + "NA NA NA NA\n" * 9 + "1 2 3 4\n", [1, 2, 3, 4]),
        ("P1 10 20\nP2 11 21\n", [10, 20, 11, 21]),
    ],
)
def test_a_table_with_words_is_neither_prose_nor_an_image(content, values):
    Path("t.txt").write_text(content)
    with dltensor.open("t.txt") as file:
        found = file["t"][...]
    assert found[~np.isnan(found)].tolist() == values
