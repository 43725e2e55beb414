"""How the package is built, and what it says when an optional one is missing."""

import platform
import re
import runpy
import sys
import sysconfig
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from dltensor import DeviceError, MissingPackageError
from dltensor.memory import devices
from dltensor.model import install
from dltensor.model.install import EXTRAS, install_hint
from dltensor.model.lazy import require
from helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
DECLARED = {k: list(map(Requirement, v)) for k, v in PROJECT["optional-dependencies"].items()}


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    (folder := tmp_path / "dltensor").mkdir()
    monkeypatch.setattr(sys, "prefix", str(folder))
    monkeypatch.setattr(sys, "executable", "/my tools/python")
    monkeypatch.setattr(
        install, "PathFinder", SimpleNamespace(find_spec=lambda name: name == "pip")
    )
    return folder


def test_the_extras_are_those_declared():
    extras = DECLARED["all"][0].extras
    assert {extra: tuple(r.name for r in DECLARED[extra]) for extra in extras} == EXTRAS


def test_the_command_suits_the_installation(prefix, monkeypatch):
    start = '--plot needs matplotlib, from the extra "plot": '
    hint = install_hint("--plot", "matplotlib")
    assert hint == start + "'/my tools/python' -m pip install matplotlib"
    monkeypatch.setattr(install.PathFinder, "find_spec", lambda name: None)
    hint = install_hint("--plot", "matplotlib")
    assert hint == start + "uv pip install --python '/my tools/python' matplotlib"
    (prefix / "pipx_metadata.json").touch()
    assert install_hint("--plot", "matplotlib") == start + "pipx runpip dltensor install matplotlib"
    hint = install_hint("int1", "ml_dtypes", upgrade=True)
    assert hint == "int1 needs a newer ml_dtypes: pipx runpip dltensor install -U ml_dtypes"


def test_one_command_brings_the_whole_extra(prefix, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec.config", None)
    with pytest.raises(
        MissingPackageError, match='needs fsspec, from the extra "remote"'
    ) as caught:
        require("fsspec.config", "reading a URL")
    assert str(caught.value).endswith(" ".join(EXTRAS["remote"]))


def test_a_broken_package_is_not_called_missing(monkeypatch):
    Path("broken.py").write_text("raise ImportError('libGL.so.1 is absent')")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(MissingPackageError, match="installed but fails to import: libGL"):
        require("broken", "--plot")


def test_no_other_module_words_a_command():
    sources = [*(ROOT / "core").rglob("*.py"), *(ROOT / "cli").rglob("*.py")]
    assert [at.name for at in sources if re.search("pip3? install", at.read_text("utf-8"))] == []


def test_macos_is_not_sent_after_cuda(monkeypatch):
    [bindings] = DECLARED["cuda"]
    systems = ("linux", "win32", "darwin")
    assert [bindings.marker.evaluate({"sys_platform": s}) for s in systems] == [True, True, False]
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.delitem(sys.modules, "dltensor.memory.cuda", raising=False)
    with pytest.raises(DeviceError, match="no CUDA for macOS"):
        devices._count.__wrapped__("cuda")


@pytest.mark.parametrize("free_threaded", [False, True])
def test_the_stable_abi_is_used_where_there_is_one(free_threaded, monkeypatch):
    given = {}
    setuptools = SimpleNamespace(setup=given.update, Extension=lambda _, **k: SimpleNamespace(**k))
    monkeypatch.setitem(sys.modules, "setuptools", setuptools)
    monkeypatch.setattr(sysconfig, "get_config_var", {"Py_GIL_DISABLED": free_threaded}.get)
    runpy.run_path(str(ROOT / "setup.py"))
    built = given["ext_modules"]
    settings = (
        *(e.define_macros for e in built),
        *(e.py_limited_api for e in built),
        given["options"],
    )
    assert {bool(setting) for setting in settings} == {not free_threaded}
