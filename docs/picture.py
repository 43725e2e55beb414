"""Makes the README's picture from a real run of `dlt browse`: `python docs/picture.py`."""

import asyncio
import re
from contextlib import ExitStack
from pathlib import Path

from dltensor.formats.base import ReadOptions
from dltensor.ops.browse import Browser
from dltensor_cli.browser.app import BrowserApp

DOCS = Path(__file__).parent


async def screenshot(app):
    async with app.run_test(size=(132, 28)) as pilot:
        for keys in ([], ["end", "2"], ["]"] * 6):
            await pilot.press(*keys)
            await pilot.pause(1)
        return app.export_screenshot(title="dlt browse sample_data/ocean.nc")


if __name__ == "__main__":
    with ExitStack() as resources:
        path = str(DOCS.parent / "sample_data" / "ocean.nc")
        svg = asyncio.run(
            screenshot(BrowserApp(Browser.open([path], ReadOptions(decode=True), resources)))
        )
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.S)  # so as to need no font from the web
    (DOCS / "browse.svg").write_text(svg.replace("<svg ", '<svg xml:space="preserve" '), "utf-8")
