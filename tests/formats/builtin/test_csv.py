import gzip
import random
from pathlib import Path

import numpy as np
import pytest

import dltensor
from damage import assert_results_and_refusals
from dltensor.formats.shared.text import parsing
from helpers import DTYPE_NAMES, assert_same_bits, random_bits, read_all

NAN, INF = np.nan, np.inf
TABLE = [[1.5, -2000.0], [0.25, 4.0]]


@pytest.fixture(params=["whole", "in blocks"])
def _any_blocks(request, monkeypatch):
    if request.param == "in blocks":
        monkeypatch.setattr(parsing, "BLOCK_BYTES", 16)
        monkeypatch.setattr(parsing, "MEMORY_BYTES", 16)


def opened(text, name="t.csv", **options):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return dltensor.open(name, **options)


def check(text, expected, others=(), **options):
    with opened(text, **options) as file:
        assert_same_bits(file["t"][...], np.array(expected))
        assert [other.name for other in file.others] == list(others)
        return file.metadata


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2000\n0.25,4",
        "1.5,-2000\r\n0.25,4\r\n\r\n",
        "1.5,-2000\r0.25,4\r",
        "1.5,-2000\r\r\n0.25,4\r\r\n\x1a",
        "1.5\t-2000\n0.25\t4\n",
        "  1.5   -2e3\n  .25\t+4  \n",
        "1.5 , -2000\n0.25 , 4\n",
        "1.5,\t-2000\n0.25,\t4\n",
        "1.5|-2000\n0.25|4\n",
        "1,5;-2000\n0,25;4\n",
        "1,5;-2.000,00\n0,25;4\n",
        "1,5\t-2\xa0000\n0,25\t4\n",
        "1,5 -2000\n0,25 4\n",
        "1.5;-2'000\n0.25;4\n",
        '"1,5","-2000"\n"0,25","4"\n',
        '1.5,"-2,000"\n0.25,4\n',
        '"1.5" , "-2000"\n"0.25" , "4"\n',
        "1.5,-2000,\n0.25,4,\n",
        "a,b\n1.5,-2000,\n0.25,4\n",
        "sep=;\n1,5;-2000\n0,25;4\n",
        "1.5D+00 -2.0D3\n2.5d-01 4\n",
        "1.5,\u22122000\n0.25,\xa04\n",
        '150%,"($2,000.00)"\n25 %,4 €\n',
        "1.5,2000-\n0.25,4\n",
        '# a "remark\n1.5,-2000 # first\n% more\n\n0.25,4\n// end\n',
        "Survey,\nMay\n\nx,y\nm,kg\n1.5,-2000\n0.25,4\n",
        '"two\nlines","a ""b"", c"\n1.5,-2000\n0.25,4\n',
        "true,false\n1.5,-2000\n0.25,4\n",
        "depth in m   flow\n1.5 -2000\n0.25 4\n",
        *(
            "größe,b\r\n1.5,-2000\r\n0.25,4\r\n".encode(encoding)
            for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
        ),
        gzip.compress(b"1.5,-2000\n", mtime=0) + gzip.compress(b"0.25,4\n", mtime=0),
    ],
    ids=repr,
)
def test_one_table_as_people_save_it(text):
    check(text, TABLE)


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7", [[7]]),
        ("1,2,3", [[1, 2, 3]]),
        ("0,1,2\n3,4,5\n", [[0, 1, 2], [3, 4, 5]]),
        ("2019,2020\n3,4\n", [[2019, 2020], [3, 4]]),
        ("1,,3\n,5,\n", [[1, NAN, 3], [NAN, 5, NAN]]),
        ("1\t\t3\n\t5\t6\n", [[1, NAN, 3], [NAN, 5, 6]]),
        ("a,b\n1,\n2,\n", [[1, NAN], [2, NAN]]),
        ("#N/A,1\nNA,null\n2,None\n", [[NAN, 1], [NAN, NAN], [2, NAN]]),
        ("NA,NA\n1,2\n", [[NAN, NAN], [1, 2]]),
        ("-Inf,Infinity\n-0,1.#INF\n", [[-INF, INF], [-0.0, INF]]),
        ("ok,n\nTRUE,1\nfalse,2\n", [[1, 1], [0, 2]]),
        ("x\n1\n\n3\n\n\n", [[1], [NAN], [3]]),
        ('x\n""\n1\n', [[NAN], [1]]),
        ("9007199254740993,-9223372036854775808\n", [[2**53 + 1, -(2**63)]]),
        ("18446744073709551615,1\n", np.array([[2**64 - 1, 1]], "u8")),
        ("9007199254740994,0.5\n", [[2.0**53 + 2, 0.5]]),
        ("0.07%\n", [[0.0007]]),
    ],
    ids=repr,
)
def test_values_and_dtype(text, expected):
    check(text, expected)


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize(
    ("text", "others"),
    [
        ("day,a,b\n2024-01-02,1,2\n2024-01-03,3,4\n", ["day"]),
        ("Room 101\t1\t2\nRoom 102\t3\t4\n", ["column 1"]),
        ("id,a,b\n2020_01,1,2\n2020_02,3,4\n", ["id"]),
        ('a,note,b\n1,"x\n5,6,7\n#",2\n3,5" pipe,4\n', ["note"]),
        ("colour,a,b\n#ff0000,1,2\n# no more red\nblue,3,4\n", ["colour"]),
        ("# two words\nof 1 2\n# 3 4\n", ["column 1"]),
        (",0,1\n0,1,2\n1,3,4\n", ["column 1"]),
        (",a,b\n1,1,2\n2,3,4\n", ["column 1"]),
        ('"a" "b"\n"1" 1 2\n"2" 3 4\n', ["column 1"]),
        ("land,2019,2020\nFR,1,2\nDE,3,4\n", ["land"]),
        ("|1|2|\n|3|4|\n", ["column 1"]),
        ("1,2\n,\n3,4\n", ["line 2"]),
        ("a,b\n1,2\na,b\n3,4\n", ["line 3"]),
        ("Rate,50\n\na,b\n1,2\n3,4\n", ["line 1"]),
        ("a,b\n1,2\n3,4\n\nSource: the survey\n", ["line 5"]),
        ("who,a,b\nsum,1,2\nBo,3,4\nTotal,4,6\n", ["who", "line 4"]),
        ("who,a,b\nTotal,1,2\nBo,3,4\n", ["who"]),
    ],
    ids=repr,
)
def test_what_is_left_out_is_listed(text, others):
    check(text, [[1, 2], [3, 4]], others)


def test_words_above_the_rows_are_metadata():
    metadata = check("# by hand\nMay,,\nsite,größe,b\nx,1,2\n".encode("cp1252"), [[1, 2]], ["site"])
    assert metadata == {"comments": "by hand", "title": "May", "columns": ["größe", "b"]}


@pytest.mark.parametrize(
    ("last", "dtype", "row"), [("5,6", "i8", [5, 6]), ("5,.5", "f8", [5, 0.5])]
)
def test_the_whole_file_decides_the_dtype(last, dtype, row, monkeypatch):
    monkeypatch.setattr(parsing, "BLOCK_BYTES", 64)
    expected = np.array([[-0.0, 2]] * 900 + [row]).astype(dtype)
    check("-0,2\n" * 900 + last, expected)


def test_the_whole_file_decides_which_columns_are_labels(monkeypatch):
    monkeypatch.setattr(parsing, "BLOCK_BYTES", 256)
    check("7,1\n" * 300 + "".join(f"A/{n},1\n" for n in range(50)), [[1]] * 350, ["column 1"])
    with pytest.raises(dltensor.DamagedError, match='line 1, column 1: "soon"'):
        opened("soon,1\n" * 300 + "7,1\n" * 900)


@pytest.mark.parametrize(
    ("row", "kind", "message"),
    [
        ("3,4O", "damaged", 'line 902, column 2: "4O" is not a number'),
        ("#DIV/0!,4", "damaged", 'line 902, column 1: "#DIV/0!" is not a number'),
        ("1_0,4", "damaged", 'line 902, column 1: "1_0" is not a number'),
        ("3,-", "damaged", 'line 902, column 2: "-" is not a number'),
        ("3,TRUE", "damaged", 'line 902, column 2: "TRUE" is in a column of numbers'),
        ("3,1e999", "damaged", 'line 902, column 2: "1e999" is too large'),
        ('3,"4,5"', "damaged", "pass --decimal ,"),
        ("3", "damaged", "line 902, column 2: the row has 1 cell where the table has 2"),
        ("3,4,5", "damaged", "line 902, column 3: the row has 3 cells"),
        ("see the note", "damaged", "line 902, column 2: the row has 1 cell"),
        ('3,"4', "damaged", "line 902: a quoted cell is never closed"),
        ('3,"4"5', "damaged", "line 902: a quoted cell has text after it"),
        ("9007199254740993,4", "unsupported", 'line 902, column 1: "9007199254740993" would be'),
        ("3,\0", "unknown_format", "NUL bytes"),
    ],
)
def test_a_fault_deep_in_the_file_is_named(refused, monkeypatch, row, kind, message):
    monkeypatch.setattr(parsing, "BLOCK_BYTES", 256)
    Path("t.csv").write_text("a,b\n" + "1.5,2\n" * 900 + row + "\n" + "1,2\n" * 99)
    assert message in refused(kind, "convert", "t.csv", "out.npy")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,4,5\n6,7,8\n", "line 1, column 3: the row has 2 cells"),
        ("who,a,b\nAl,1\nBo,1,2\nCy,3,4\n", "line 2, column 3"),
        ("who,a\nAl,oops\nBo,1\nCy,3\n", 'line 2, column 2: "oops"'),
        ("1\t\t3\n4\t5\n6\t7\t8\n", "line 2, column 3"),
        ("x,y\n1,5,2,5\n", "line 1 has 2 headings but the rows have 4 cells"),
        ("18446744073709551615,-1\n", "fits no integer type"),
        ("1" * 30, "fits no integer type"),
        ("[1, 2, 3]\n", "printed in brackets"),
        ("a,b\n", "no rows of numbers"),
        ("\n\n", "no rows of numbers"),
        (gzip.compress(b"1,2\n" * 99, mtime=0)[:-9], "truncated"),
    ],
    ids=repr,
)
def test_refusals(text, message):
    with pytest.raises(dltensor.DltError, match=message):
        opened(text)


@pytest.mark.parametrize(
    ("text", "flag", "readings"),
    [
        ("1,234\t5\n", "decimal", {".": [[1234, 5]], ",": [[1.234, 5]]}),
        ("1.234;5\n", "decimal", {".": [[1.234, 5]], ",": [[1234, 5]]}),
        ('"1,234",5\n', "decimal", {".": [[1234, 5]], ",": [[1.234, 5]]}),
        ("x\n1,5\n2,25\n", "decimal", {",": [[1.5], [2.25]]}),
        ("x\n$1,234.5\n", "delimiter", {"tab": [[1234.5]]}),
        ("1,05\n2,5\n", "delimiter", {",": [[1, 5], [2, 5]]}),
        ("1,5 200,5\n", "delimiter", {",": [[1, 5200, 5]], "space": [[1.5, 200.5]]}),
        ("0,1\n0.5,1.0\n", "header", {True: [[0.5, 1]], False: [[0, 1], [0.5, 1]]}),
        ("nm,400,410\n1,2,3\n", "header", {True: [[1, 2, 3]]}),
    ],
    ids=repr,
)
def test_a_doubtful_reading_names_the_flag_that_settles_it(text, flag, readings):
    with pytest.raises(dltensor.UsageError, match=f"line .*--{flag}"):
        opened(text)
    for value, expected in readings.items():
        check(text, expected, **{flag: value})


def test_flags(refused):
    for word in ("tab", "\\t", "\t"):
        check("1\t2\n", [[1, 2]], delimiter=word)
    check("1:2\n", [[1, 2]], delimiter=":")
    assert "one character" in refused("usage", "inspect", "t.csv", "--delimiter", "::")
    assert "must be . or ," in refused("usage", "inspect", "t.csv", "--decimal", "x")


@pytest.mark.parametrize(
    "text", ["1.5", "1 2\n3 4\n", "a,b\n1,2\n", "who;n\nAl;1,5\nBo;2\n", "# x\nloss\n1\n2\n"]
)
def test_a_table_is_known_without_its_suffix(text):
    for data in (text.encode(), text.encode("utf-16"), gzip.compress(text.encode())):
        with opened(data, "t") as file:
            assert file.format == "csv"


@pytest.mark.parametrize(
    "text",
    [
        "Entry not found",
        "404: Not Found",
        "Error 503\n",
        "<html>\n1\n2\n3\n</html>",
        "[\n1,\n2,\n3\n]",
        '{"a": 1,\n"b": 2}',
        "We trained 3 models on 8 cards.\nEach took 12 hours, or so.\n",
        "layers: 12\nheads: 8\n",
        b"1,2\n\x01\x02\x03",
    ],
    ids=repr,
)
def test_other_text_is_not_taken_for_a_table(text):
    with pytest.raises(dltensor.UnknownFormatError):
        opened(text, "t")


PROSE = "It was trained on read speech.\nIt does less well on calls or in a car.\n"


@pytest.mark.parametrize(
    "text",
    [
        PROSE + "\nLast changed in\n2024\n",
        "2024\n" + PROSE,
        "We trained 3 models on a few old cards.\nEach took 12 hours or so to finish.\n",
        "这是一个小模型。\n它只用于研究。\n2024\n",
    ],
)
@pytest.mark.parametrize("name", ["t.txt", "t.csv"])
def test_prose_is_no_table_whatever_its_suffix(text, name):
    with pytest.raises(dltensor.UnknownFormatError, match="mostly sentences"):
        opened(text, name)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (PROSE + "1\n2\n", {}),
        ("text,score\nit was a good film,1\nit was a bad film,2\n", {}),
        ("the cat sat on 1\nthe dog sat on 2\n", {}),
        (PROSE * 2 + "1\n2\n", {"delimiter": "tab"}),
    ],
)
def test_a_table_may_have_sentences(text, options):
    with opened(text, **options) as file:
        assert file["t"][...].tolist() == [[1], [2]]


def test_a_list_of_words_is_not_a_damaged_table():
    with pytest.raises(dltensor.UnknownFormatError, match="does not look like a table"):
        opened("[PAD]\n[UNK]\nthe\n1\n2\nof\nand\n", "vocab.txt")
    with pytest.raises(dltensor.DamagedError):
        opened("1\n2\n3\nof\n", "t.txt")


def test_a_guessed_code_page_is_warned_of(dlt):
    Path("t.csv").write_bytes("Время;Длина\n1;2\n".encode("cp1251"))
    assert "read as Windows-1252" in dlt("inspect", "t.csv").err
    told = dlt("inspect", "t.csv", "--encoding", "cp1251", "--json")
    assert (told.json["metadata"]["columns"], told.err) == (["Время", "Длина"], "")


@pytest.mark.usefixtures("tiny_boxes")
@pytest.mark.parametrize("name", [name for name in DTYPE_NAMES if "complex" not in name])
def test_written_values_read_back_exactly(name):
    values = random_bits(name, (7, 30))
    dltensor.save("t.csv", {"x": values})
    wide = "f8" if "float" in name else "u8" if name == "uint64" else "i8"
    with np.errstate(invalid="ignore"):
        expected = values.astype(wide)
    np.testing.assert_array_equal(read_all("t.csv")["t"], expected, strict=True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "0.0,1.0\n-0.0,nan\n-inf,1e+16\n"),
        ("t.tsv", "0.0\t1.0\n-0.0\tnan\n-inf\t1e+16\n"),
        ("t.TXT.gz", "0.0 1.0\n-0.0 nan\n-inf 1e+16\n"),
    ],
)
def test_the_suffix_picks_the_delimiter(name, text):
    values = np.array([[0, 1], [-0.0, NAN], [-INF, 1e16]])
    assert not dltensor.save(name, {"x": values}).changes
    data = Path(name).read_bytes()
    assert (gzip.decompress(data) if name.endswith("gz") else data).decode() == text
    assert_same_bits(read_all(name)["t"], values)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "txt"])
def test_our_own_text_never_needs_a_flag(suffix):
    chance = np.random.default_rng(0)
    pools = [[0, 1, 2, 5, 234, 2019, 2020], [0.0, 1.0, 1.234, NAN, INF, 1e22]]
    for turn in range(24):
        values = chance.choice(pools[turn % 2], chance.integers(1, 4, 2))
        dltensor.save(f"t.{suffix}", {"x": values}, force=True)
        assert_same_bits(read_all(f"t.{suffix}")["t"], values)


@pytest.mark.parametrize(("shape", "back"), [((), "1x1"), ((3,), "3x1"), ((2, 20_000), "2x20000")])
def test_any_rank_is_read_back_as_a_matrix(shape, back):
    values = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    (change,) = dltensor.save("t.csv", {"x": values}).changes
    assert change.message.endswith(f"float64 {back}")
    assert read_all("t.csv")["t"].ravel().tolist() == values.ravel().tolist()


def test_an_empty_tensor_is_refused():
    with pytest.raises(dltensor.UnsupportedError, match="empty tensor"):
        dltensor.save("t.csv", {"x": np.ones((0, 3))})


@pytest.mark.usefixtures("tiny_boxes")
def test_gzip_bytes_do_not_depend_on_threads():
    np.save("in.npy", np.arange(600).reshape(20, 30))
    for threads in (1, 3):
        dltensor.convert("in.npy", f"{threads}.csv", compress="gzip", threads=threads)
    assert Path("1.csv").read_bytes() == Path("3.csv").read_bytes()
    assert read_all("3.csv")["3"][19, 29] == 599


def test_any_text_ends_in_a_result_or_our_error():
    chance = random.Random(0)
    pieces = [*'0123,,,;\t \n\n\n."#-%e', "x", "NA", "true", "9" * 20, "\u2212", "\u200b", "\r"]

    def attempt():
        text = "".join(chance.choices(pieces, k=chance.randrange(1, 25)))
        with opened(text, header=chance.choice([None, None, True, False])) as file:
            assert file["t"][...].size

    assert_results_and_refusals([attempt] * 500)


@pytest.mark.parametrize(
    ("text", "rows", "listed"),
    [
        ("metric,a\nrevenue,1\n# of users,30\ncost,5\n", [[1], [5]], "line 3"),
        ("% growth,1.5\nrevenue,1\ncost,5\n", [[1], [5]], "line 1"),
        ('metric,a\nrevenue,1\n"# of users",30\n', [[1], [30]], "metric"),
        ("order,amount\n#1001,1.5\n#1002,2.5\n", [[1.5], [2.5]], "order"),
        ("#1001,1.5\n#1002,2.5\n", [[1.5], [2.5]], "column 1"),
        ("1,2\n#3,4\n", [[1, 2]], "line 2"),
        (",\n1.0,2.0\n", [[1, 2]], "line 1"),
        ('a\n1.0\n""\n', [[1], [np.nan]], None),
    ],
)
def test_no_row_vanishes_unlisted(text, rows, listed):
    Path("t.csv").write_text(text)
    with dltensor.open("t.csv") as file:
        np.testing.assert_array_equal(file["t"][...], rows)
        assert listed in [other.name for other in file.others] if listed else not file.others


def test_a_shuffled_index_brings_a_warning(dlt):
    Path("t.csv").write_text(",a\n2,0.3\n0,0.1\n1,0.2\n")
    assert "may be an index" in dlt("convert", "t.csv", "t.npy").err


@pytest.mark.parametrize(
    ("text", "is_warned"),
    [
        ("400,450,500\n0.1,0.2,0.3\n", True),
        ("0,1,2\n7,3,9\n", True),
        ("0,1,2\n3,4,5\n", False),
        ("4,5,6\n7,3,9\n", False),
    ],
)
def test_a_first_row_that_may_be_headings_is_warned_of(text, is_warned, dlt):
    Path("t.csv").write_text(text)
    found = dlt("inspect", "t.csv", "--json").json
    assert (found["tensors"][0]["shape"], bool(found["warnings"])) == ([2, 3], is_warned)
    assert dlt("inspect", "t.csv", "--no-header", "--json").json["warnings"] == []


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("heading", ["°C", "µm", "€", "größe", "±", "m²"])
def test_the_encoding_of_a_short_file(encoding, heading):
    Path("t.csv").write_bytes(f"{heading};b\n–1;2\n3;4\n".encode(encoding))
    with dltensor.open("t.csv") as file:
        assert file["t"][...].tolist() == [[-1, 2], [3, 4]]
        assert file.metadata == {"columns": [heading, "b"]}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_file_that_is_ascii_until_far_down(encoding):
    Path("t.csv").write_bytes(("1;2\n" * 100_000 + "€5;1\xa0000\n").encode(encoding))
    assert read_all("t.csv")["t"][-2:].tolist() == [[1, 2], [5, 1000]]


@pytest.mark.parametrize("before", [1, 2])
def test_the_first_character_that_is_not_ascii_may_straddle_two_reads(before):
    start = "1,2\n" * (parsing.BLOCK_BYTES // 4 - 1) + " " * (4 - before)
    Path("t.csv").write_bytes(f"{start}€5,6\n".encode())
    assert read_all("t.csv")["t"][-1].tolist() == [5, 6]


def test_an_encoding_can_be_given(dlt, refused):
    Path("t.csv").write_bytes("вес,рост\n1,2\n".encode("cp1251"))
    report = dlt("inspect", "t.csv", "--encoding", "cp1251", "--json").json
    assert report["metadata"] == {"columns": ["вес", "рост"]}
    assert "not utf-8 text" in refused("usage", "inspect", "t.csv", "--encoding", "utf-8")
    for name in ("klingon", "base64"):
        assert f'"{name}" is unknown' in refused("usage", "inspect", "t.csv", "--encoding", name)
    np.save("x.npy", np.ones(2))
    assert "no input is text" in refused(
        "usage", "convert", "x.npy", "x.csv", "--encoding", "utf-16"
    )
