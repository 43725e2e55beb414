"""The manual's examples run, and it names all that is public."""

import os
import re
import runpy
import shlex

import pytest

import dltensor
from dltensor_cli.main import COMMANDS
from helpers import ROOT, SAMPLES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture(autouse=True)
def _samples():
    os.symlink(SAMPLES, "sample_data")


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page):
    exec("\n".join(blocks(page, "python")), {})
    assert len(os.listdir()) > 1


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "sh")], ids=lambda p: p.name)
def test_shell_examples_run(page, dlt):
    for line in re.findall(r"^dlt (.*)", "\n".join(blocks(page, "sh")), re.M):
        outcome = dlt(*shlex.split(line))
        assert outcome.code == 0, outcome.err


def test_the_readme_shows_real_output(dlt):
    command, shown = blocks(PAGES[0], "console")[0].split("\n", 1)
    assert dlt(*command.split()[2:]).out == shown


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_generated_tables_are_fresh(page):
    fresh = runpy.run_path(str(ROOT / "docs" / "generate.py"))["fresh"]
    assert page.read_text("utf-8") == fresh(page), "run python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        text = (page.parent / path if path else page).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.M)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]


def test_everything_public_is_documented():
    api, commands = (
        (ROOT / "docs" / name).read_text("utf-8") for name in ("python.md", "commands.md")
    )
    assert [name for name in dltensor.__all__ if not re.search(rf"`{name}\b", api)] == []
    assert [name for name in COMMANDS if f"`dlt {name}" not in commands] == []
