"""Telling URLs from paths, and showing them without their secrets."""

from __future__ import annotations

import os
import re

STREAM = "-"

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+"


def is_url(path: str) -> bool:
    """A file that exists is never one, so a local name cannot cause a request."""
    return bool(re.match(rf"({_SCHEME}::)*{_SCHEME}://", path)) and not os.path.lexists(path)


def shown(path: str) -> str:
    """A URL less its user, password, query and fragment, any of which may be a credential."""
    if "://" not in path:
        return path
    return re.sub(r"[?#].*", "", re.sub(r"(://)[^/?#]*@", r"\1", path), flags=re.DOTALL)


def scrubbed(text: str) -> str:
    """Text from elsewhere, such as a library's error, with each URL in it as `shown` gives it."""
    return re.sub(r"://[^\s'\"]*[^\s'\":,.)]", lambda url: shown(url[0]), text)
