"""Rewrites the manual's tables and screens from the code: `python docs/generate.py`."""

import contextlib
import io
import os
import re
import shlex
import tempfile
from pathlib import Path
from unittest import mock

import typer

from dltensor.formats.registry import FORMATS
from dltensor.model.dtype import BLOCKS, NUMERIC
from dltensor_cli.main import build_app, run

REGION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
SCREEN = re.compile(r"(<!-- screen -->\n```console\n)(.*?)(```)", re.DOTALL)
DURATION = re.compile(r" in [\d.]+ [mµ]?s")
ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What the screens' commands find in their folder.
INPUTS = {
    "sample_data": ROOT / "sample_data",
    "step_1000": ROOT / "tests/formats/distributed/samples/ranks-mesh/checkpoint",
}
COMMANDS = typer.main.get_command(build_app()).commands
ON_EVERY_COMMAND = ("as_json", "debug", "quiet")


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in cells) + " |\n" for cells in lines
    )


def code(words):
    return " ".join(f"`{word}`" for word in words)


def is_for_reading(parameter):
    return getattr(parameter, "rich_help_panel", None) == "Reading"


def options(parameters):
    def row(option):
        flags = ", ".join(sorted([*option.opts, *option.secondary_opts], key=lambda f: f[1] == "-"))
        return [f"`{flags} {option.metavar}`" if option.metavar else f"`{flags}`", option.help]

    rows = [row(option) for option in parameters if option.name not in ON_EVERY_COMMAND]
    return table(["Option", "Meaning"], rows) if rows else ""


def command(name):
    parameters = COMMANDS[name].params
    arguments = [p.metavar for p in parameters if p.param_type_name == "argument"]
    own = [p for p in parameters if p.param_type_name == "option" and not is_for_reading(p)]
    summary = " ".join(COMMANDS[name].help.split("\n\n")[0].split())
    return f"`{' '.join(['dlt', name, *arguments])}`: {summary}\n\n{options(own)}".rstrip() + "\n"


def formats():
    def row(found):
        count = len(found.dtypes - BLOCKS)
        dtypes = "all" if count == len(NUMERIC) else f"{count} of {len(NUMERIC)}"
        holds = ["one tensor"] * found.one_tensor + ["tied weights"] * found.keeps_ties
        holds += [f"{found.metadata} metadata"] * (found.metadata != "none")
        holds += [f"rank up to {found.max_rank}"] * (found.max_rank < 64)
        holds += [kind for kind in found.carries if kind != "null"]
        holds += ["shards"] * bool(found.shard_name) + ["chunks"] * found.chunked
        return [
            code([found.name]),
            code(found.suffixes),
            dtypes + ", and blocks" * bool(found.dtypes & BLOCKS),
            ", ".join(found.stypes),
            ", ".join(holds),
            code(found.codecs),
        ]

    headings = ["Format", "Suffixes", "Dtypes", "Storage types", "Holds", "`--compress`"]
    return table(headings, [row(FORMATS[name]) for name in sorted(FORMATS) if FORMATS[name].dtypes])


class Terminal(io.TextIOWrapper):
    def __init__(self):
        super().__init__(io.BytesIO(), "utf-8")

    def isatty(self):
        return True


def screen(found):
    """Run a block's commands on 80 columns. If only timings differ, keep the block as it is."""
    terminal = Terminal()
    with (
        contextlib.redirect_stdout(terminal),
        contextlib.redirect_stderr(terminal),
        mock.patch.dict(os.environ, COLUMNS="80", NO_COLOR="1"),
        mock.patch("dltensor_cli.terminal.progress._QUIET_SECONDS", 1e9),
    ):
        for line in re.findall(r"^\$ dlt (.*)", found[2], re.M):
            print("$ dlt", line)
            run(shlex.split(line))
    terminal.seek(0)
    text = terminal.read()
    return (
        found[0]
        if DURATION.sub("", text) == DURATION.sub("", found[2])
        else found[1] + text + found[3]
    )


def fresh(page):
    """The page's text, as it should be."""

    def region(found):
        if found[2] == "reading":
            text = options(filter(is_for_reading, COMMANDS["inspect"].params))
        else:
            text = formats() if page.name == "formats.md" else command(found[2])
        return found[1] + text + found[3]

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, target in INPUTS.items():
            os.symlink(target, name)
        return SCREEN.sub(screen, REGION.sub(region, page.read_text("utf-8")))


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(fresh(page), "utf-8")
