"""`dlt browse`, driven by Textual's pilot."""

import asyncio
import sys
import threading
from contextlib import ExitStack
from functools import partialmethod

import numpy as np
import pytest

import dltensor
from dltensor.files.source import LocalFile
from dltensor.formats.base import ReadOptions
from dltensor.ops.browse import GAP, Browser, Plane
from helpers import DTYPE_NAMES, SAMPLES, flip_byte, random_bits

pytest.importorskip("textual")
from textual import events

from dltensor_cli.browser.app import BrowserApp

MODEL, QUANTIZED = SAMPLES / "tiny_model.safetensors", SAMPLES / "tiny_model_fp8.safetensors"
CUBE = np.arange(3 * 4 * 500 * 60, dtype="i4").reshape(3, 4, 500, 60)


class User:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app

    @property
    def screen(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    async def sees(self, *words):
        """Wait until the screen has these, where any run of spaces counts as one."""
        for _ in range(1000):
            await self.pilot.pause(0.02)
            if all(word in " ".join(self.screen.split()) for word in words):
                return
        pytest.fail(f"{words} never came:\n{self.screen}")

    async def presses(self, keys, *then):
        await self.pilot.press(*keys.split())
        await self.sees(*then)

    async def finds(self, text, *then):
        await self.pilot.press("slash", *text, "enter")
        await self.sees(*then)


def browsing(script, *paths, size=(80, 24)):
    """Run the app as the command does, and fail if it crashes.

    Textual's `run_test` closes the screen while the app still handles events. No real run does.
    """

    async def drive(pilot):
        try:
            await script(User(pilot))
        finally:
            pilot.app.exit(return_code=pilot.app.return_code or 0)

    with ExitStack() as resources:
        app = BrowserApp(Browser.open(list(map(str, paths)), ReadOptions(), resources))
        asyncio.run(app.run_async(headless=True, size=size, auto_pilot=drive))
    assert app.return_code == 0


@pytest.mark.parametrize("size", [(80, 24), (140, 40)])
def test_the_file_the_tree_and_each_view(size):
    async def script(user):
        await user.sees("safetensors, 21.7 KiB", "step = 1200", "layers. 14.2 KiB", "q Quit")
        await user.presses("down down right", "12 tensors", "3.")
        await user.finds("2.mlp", "bfloat16 64x16", "at [37, 5]: 9 is", "log scale", "max 9,")
        await user.presses("2", "▀▀▀", "^0", "a Axes")
        await user.presses("j", "5 6", "37 9 ")
        await user.presses("4", "no attributes")
        await user.presses("escape", "embed.weight", "layers.2.mlp.weight", "norm.weight")

    browsing(script, MODEL, size=size)


def test_values_scroll_and_other_axes_are_chosen():
    np.save("cube.npy", CUBE)

    def row(values):
        return " ".join(map(str, values[:3]))

    async def script(user):
        await user.sees("cube")
        await user.presses("down 3 tab", "[0, 0, rows, columns]", row(CUBE[0, 0, 1]))
        await user.presses("down right ] o ] ]", "[1, 2, rows, columns]", row(CUBE[1, 2, 1, 1:]))
        await user.presses("end", f"{CUBE[1, 2, -1, -2]} {CUBE[1, 2, -1, -1]}")
        await user.presses("a a", "[1, columns, 0, rows]", row(CUBE[1, :, 0, 1]))

    browsing(script, "cube.npy")


def test_decoding_on_a_key():
    async def script(user):
        await user.sees("encoded")
        await user.finds("2.mlp.weight", "float8_e4m3fn", "d decodes it", "max 448")
        await user.presses("d", "float32 64x16", "max 9,", "decoded")
        await user.presses("d", "max 448")

    browsing(script, QUANTIZED)


def test_two_files():
    ones = np.ones((2, 3), "f4")
    dltensor.save("a.npz", {"equal": ones, "moved": ones, "ours": ones, "wide": ones})
    dltensor.save(
        "b.h5", {"equal": ones, "moved": ones * [1, 1, 4], "theirs": ones, "wide": ones.T}
    )

    async def script(user):
        await user.sees("A ours", "B theirs")
        await user.presses("c", "= equal", "≠ moved", "≠ wide", "1 same")
        await user.presses("down down", "2 of 6 differ, from [0, 2]", "max abs 3")
        await user.presses("3", "showing A - B", "1 0 0 -3")
        await user.presses("s s", "showing B", "1 1 1 4")

    browsing(script, "a.npz", "b.h5", size=(120, 24))


def test_damage_is_a_message_and_names_stay_text():
    odd = "[red]x[bold]\x1b"
    np.savez("m.npz", a=np.ones(10_000), **{odd: np.arange(3)})
    flip_byte("m.npz", 40_000)

    async def script(user):
        await user.sees("[red]x[bold]\\x1b")
        await user.presses("down down", "CRC-32")
        await user.presses("up", "min 0, max 2")
        assert "\x1b" not in user.screen

    browsing(script, "m.npz")


def test_a_pane_that_overflows_is_drawn_once(monkeypatch):
    dltensor.save("m.h5", {"w": np.ones(2)}, metadata={f"key{n}": n for n in range(99)})
    calls, real = [], Browser.overviews
    monkeypatch.setattr(Browser, "overviews", lambda self: calls.append(1) or real(self))

    async def script(user):
        await user.sees("key0 = 0")
        await user.presses("tab end", "key98 = 98")
        calls.clear()
        await user.pilot.pause(0.5)
        assert not calls

    browsing(script, "m.h5")


def test_a_long_level_comes_a_page_at_a_time():
    dltensor.save("m.safetensors", {f"t{n}": np.full(2, n) for n in range(5000)})

    async def script(user):
        await user.sees("t0")
        assert len(user.app.query_one("Names").root.children) == 201
        await user.presses("end", "min 200, max 200")
        await user.finds("t4999", "min 4999")
        await user.presses("escape", "t4998", "min 4999")

    browsing(script, "m.safetensors")


def test_work_that_the_user_has_left_is_dropped(monkeypatch):
    dltensor.save("m.safetensors", {"large": np.ones(30_000_000, "f4"), "small": np.arange(3)})
    large_reads, moved_on, real = [], threading.Event(), LocalFile.read_into

    def slow(self, offset, out):
        if len(out) > 100_000:
            large_reads.append(len(out))
            moved_on.wait(30)
        real(self, offset, out)

    async def script(user):
        await user.sees("large")
        monkeypatch.setattr(LocalFile, "read_into", slow)
        await user.presses("down", "float32 30000000")
        while not large_reads:
            await user.pilot.pause(0.02)
        await user.presses("down", "min 0, max 2")
        moved_on.set()

    browsing(script, "m.safetensors")
    assert sum(large_reads) < 30_000_000


def test_every_dtype_and_rank_answers_every_question():
    shapes = [(), (5,), (4, 6), (2, 3, 4)]
    tensors = {f"{n}{len(s)}": random_bits(n, s) for n in DTYPE_NAMES for s in shapes}
    tensors["sparse"] = dltensor.MXTensor(np.eye(4, 6)).tostype("csr")
    dltensor.save("m.npz", tensors)
    with ExitStack() as resources:
        browser = Browser.open(["m.npz"] * 2, ReadOptions(), resources)
        for name, values in tensors.items():
            plane, window = Plane.of(values.shape).turned(), (slice(0, 9),) * 2
            assert browser.values(name, "A", plane, window, None).shape == plane.sides
            assert not browser.values(name, GAP, plane, window, None).any()
            assert browser.picture(name, "B", plane, (9, 9), None).cells.size == np.prod(
                plane.sides
            )
            assert browser.summary(name, GAP, 5, None).histogram.moments.high == 0
        assert browser.compare(None, None) == []


def test_it_needs_a_terminal(dlt):
    code, _, message = dlt("browse", MODEL)
    assert (code, "needs a terminal" in message) == (2, True)


def test_differences_are_exact_and_sparse_ones_stay_sparse():
    for name, last in (("a.npz", 1), ("b.npz", 0)):
        parts = {"data": np.array([5.0, last]), "indices": np.array([[0, 10**6 - 1]] * 2)}
        vast = dltensor.MXTensor.from_parts("coo", (10**6, 10**6), **parts)
        dltensor.save(name, {"times": np.array([2**60 + last]), "vast": vast})
    with ExitStack() as resources:
        browser = Browser.open(["a.npz", "b.npz"], ReadOptions(), resources)
        for name in ("times", "vast"):
            assert browser.summary(name, GAP, 5, None).histogram.moments.high == 1


def test_keys_right_after_the_slash_are_searched_for():
    async def script(user):
        await user.sees("embed")
        for key in "/qd":
            user.app.post_message(events.Key("slash" if key == "/" else key, key))
        await user.sees("qd", "no tensors")

    browsing(script, MODEL, size=(50, 24))


def test_quitting_while_events_still_come():
    async def keep_moving(app):
        names = app.query_one("Names")
        while app.post_message(names.NodeHighlighted(names.root)):
            await asyncio.sleep(0)

    moving = []

    async def script(user):
        await user.sees("embed")
        moving.append(asyncio.create_task(keep_moving(user.app)))

    browsing(script, MODEL)
    assert moving[0].done()


def test_a_crash_is_not_a_success(dlt, monkeypatch):
    for stream in (sys.stdin, sys.stdout):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    monkeypatch.setattr(BrowserApp, "run", partialmethod(BrowserApp.run, headless=True))
    monkeypatch.setattr(BrowserApp, "on_mount", lambda _: 1 / 0)
    code, _, message = dlt("browse", MODEL)
    assert (code, "the browser stopped" in message) == (2, True)
