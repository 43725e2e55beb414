import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dltensor
from dltensor.formats.registry import FORMATS
from dltensor_cli.main import COMMANDS
from helpers import SAMPLES

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90868376\n"


@pytest.mark.parametrize("command", ["inspect", "convert"])
@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        (b"", "truncated", "empty"),
        (LFS_POINTER, "unknown_format", "Git LFS pointer, not the 90,868,376 bytes"),
        (b"\n <!DOCTYPE html><title>Sign in", "unknown_format", "HTML page"),
        (b"\x1f\x8b\x08\x00", "unknown_format", "gzip"),
        (b"Entry not found", "unknown_format", "Entry not fo"),
        ((SAMPLES / "tiny_model.safetensors").read_bytes()[:-300], "truncated", "300 missing"),
        (None, "not_found", "no such file"),
        ("folder", "unknown_format", "folder with no"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(content, kind, words, command, refused):
    if content == "folder":
        os.mkdir("m.safetensors")
    elif content is not None:
        Path("m.safetensors").write_bytes(content)
    message = refused(kind, command, "m.safetensors", *(["out.h5"] if command == "convert" else []))
    assert message.startswith("error: m.safetensors: ")
    assert words in message


def test_content_decides_the_format_and_from_overrides(dlt, refused):
    dltensor.save("m.params", {"w": np.ones(1)}, to_format="npz")
    assert dlt("inspect", "m.params", "--json").json["format"] == "npz"
    assert "not an MXNet" in refused("unknown_format", "inspect", "m.params", "--from", "mxnet")


def test_parser_errors_take_the_same_form(refused):
    assert "dlt inspect --help" in refused("usage", "inspect", "--nope")
    assert "No such command" in refused("usage", "inspekt")


def test_our_own_bugs_say_so(dlt, refused, monkeypatch):
    monkeypatch.setattr("dltensor_cli.commands.formats._record", lambda _: 1 / 0)
    assert "error: internal error: ZeroDivisionError" in refused("internal", "formats")
    assert "Traceback" in dlt("formats", "npy", "--debug").err


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command, dlt):
    outcome = dlt(command, "--help")
    assert (outcome.code, f"Example: dlt {command}" in outcome.out) == (0, True)


def test_version_and_formats(dlt):
    assert dlt("--version").out.startswith(f"dlt {dltensor.__version__} ")
    assert [row["name"] for row in dlt("formats", "--json").json["formats"]] == list(FORMATS)
    assert ".params" in dlt("formats").out


def test_convert_sums_up_on_stdout_and_warns_on_stderr(dlt):
    outcome = dlt("convert", SAMPLES / "tiny_model.safetensors", "out.npz", "--dtype", "f16")
    assert outcome.out.startswith("wrote out.npz: npz, 14 tensors")
    assert "8 tensors: cast from bfloat16 to float16" in outcome.out
    assert "warning: npz has no metadata; dropped 2 keys: format, step" in outcome.err


def test_shell_completion():
    words = {
        "_DLT_COMPLETE": "complete_bash",
        "COMP_WORDS": "dlt convert --to np",
        "COMP_CWORD": "3",
    }
    code = "import sys; sys.argv[0] = 'dlt'; import __main__; __main__.__package__ = None\n"
    code += "from dltensor_cli.main import main; main()"
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | words, capture_output=True)
    assert done.stdout.split() == [b"npy", b"npz"]


def test_a_closed_pipe_is_quiet():
    dltensor.save("m.npz", {f"n{at}": np.ones(1) for at in range(3000)})
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "dltensor_cli", "inspect", "m.npz", "--all"]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_closed_stdout_is_quiet():
    command = [sys.executable, "-m", "dltensor_cli", "formats"]
    done = subprocess.run(command, stderr=subprocess.PIPE, preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["info", "m.npz"], "use dlt inspect"),
        (["convert", "a.npz", "b.npz", "--overwrite"], "there is no --overwrite; use --force"),
        (["inspect", "openai/whisper-tiny"], "hf://openai/whisper-tiny"),
    ],
)
def test_wrong_guesses_are_answered(args, words, dlt):
    code, _, message = dlt(*args)
    assert code == 2
    assert words in message
