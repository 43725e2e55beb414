"""Jobs ask the format's row, the array and the file system, and test for none by name."""

import ast
import pickle

import pytest

import dltensor
from dltensor.formats.registry import FORMATS
from helpers import ROOT, SAMPLES

LIBRARY = ROOT / "core" / "dltensor"


def nodes_in(folder):
    for path in sorted(folder.rglob("*.py")):
        yield from ((path.name, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def test_no_job_names_a_format():
    words = {*FORMATS, *(suffix for row in FORMATS.values() for suffix in row.suffixes)}
    found = nodes_in(LIBRARY / "ops")
    assert [
        (at, n.value) for at, n in found if isinstance(n, ast.Constant) and n.value in words
    ] == []


@pytest.mark.parametrize("folder", ["arrays", "formats"])
def test_an_open_file_has_no_lock_that_a_fork_could_leave_held(folder):
    unsafe = {"threading.Lock", "threading.RLock"}
    found = ((at, n) for at, n in nodes_in(LIBRARY / folder) if isinstance(n, ast.Attribute))
    assert [at for at, node in found if ast.unparse(node) in unsafe] == []


def test_nothing_tests_for_the_local_file_system():
    comparisons = ((at, node) for at, node in nodes_in(LIBRARY) if isinstance(node, ast.Compare))
    assert [at for at, node in comparisons if ast.unparse(node).endswith(" LOCAL")] == []


@pytest.mark.parametrize("name", ["graph.npz", "survey.h5"])
def test_a_report_holds_no_arrays_and_so_can_leave_its_process(name):
    report = dltensor.convert(SAMPLES / name, "out.h5", dtype="float64")
    again = pickle.loads(pickle.dumps(report))
    assert (again.sources, again.tensors) == (report.sources, report.tensors)
    assert "float64" in {info.dtype.name for info in again.tensors}
