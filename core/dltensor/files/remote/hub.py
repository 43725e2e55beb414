"""`hf://[datasets/]OWNER/NAME[@REVISION][/FILE]`: the Hugging Face Hub, read as a web server.

huggingface_hub supplies the endpoint and the token, and lists folders.
"""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import quote, unquote

from dltensor.files.remote.web import Web
from dltensor.model.errors import UnsupportedError, UsageError
from dltensor.model.lazy import require

_PATH = r"(?is)hf://((?:datasets/|spaces/)?[^/@]+/[^/@]+)(?:@(refs/\w+/[^/]+|[^/]+))?(?:/(.*))?"


class Hub(Web):
    denial_advice = "it may be private, gated or misspelt; set HF_TOKEN or run `hf auth login`"

    def __init__(self) -> None:
        super().__init__("")
        self._library = require("huggingface_hub", "hf://")
        settings = require("huggingface_hub.constants", "hf://")
        if settings.HF_HUB_OFFLINE:
            raise UsageError("HF_HUB_OFFLINE is set, and hf:// does not use the download cache")
        self._endpoint = settings.ENDPOINT
        if token := self._library.get_token():

            def sign(request: Any) -> Any:
                request.headers["Authorization"] = f"Bearer {token}"
                return request

            self._auth = sign

    def url_of(self, path: str) -> str:
        repository, revision, file = _parts(path)
        return f"{self._endpoint}/{repository}/resolve/{quote(unquote(revision), safe='')}/{file}"

    def is_folder(self, path: str) -> bool:
        file = _parts(path)[2]
        if not file or super().is_folder(path):
            return True
        return not os.path.splitext(file)[1] and not self.exists(path)

    def names(self, folder: str) -> list[str]:
        try:
            # A shared instance would answer from the listings that it has kept.
            fs = self._library.HfFileSystem(skip_instance_cache=True)
            found = fs.ls(unquote(folder), detail=False)
        except Exception:  # a mirror may serve files only; any real fault shows when one is read
            raise UnsupportedError("the hub does not list this folder", folder) from None
        return sorted(name.rpartition("/")[2] for name in found)


def _parts(path: str) -> tuple[str, str, str]:
    if not (found := re.fullmatch(_PATH, path)):
        raise UsageError("write it as hf://OWNER/MODEL or hf://OWNER/MODEL/FILE", path)
    return found[1], found[2] or "main", found[3] or ""
