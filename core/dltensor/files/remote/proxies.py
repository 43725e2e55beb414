"""Keeps a forked child from asking macOS for its proxies, which can crash the child.

HTTP clients ask through `urllib.request`, which goes to the system only if no proxy variable is
set. So the parent asks, and the child gets the answer in those variables.
"""

from __future__ import annotations

import contextlib
import os
import sys
from urllib.parse import urlsplit

from dltensor.model import urls

# Tests turn this on.
ASKS_THE_SYSTEM = sys.platform == "darwin"

_variables: dict[str, str] = {}


def prepare_for_fork(url: str) -> None:
    """Look up the system's proxies, and whether the host of `url` is exempt, for any child."""
    if not ASKS_THE_SYSTEM:
        return
    from urllib import request

    if request.getproxies_environment():
        return
    _variables.update((f"{scheme}_proxy", proxy) for scheme, proxy in request.getproxies().items())
    exempt = _variables.setdefault("no_proxy", "localhost").split(",")  # an empty one is not "set"
    with contextlib.suppress(ValueError, OSError):
        host = urlsplit(urls.shown(url)).hostname
        if host and host not in exempt and request.proxy_bypass(host):
            _variables["no_proxy"] += f",{host}"


def _after_fork() -> None:
    if _variables and not sys.modules["urllib.request"].getproxies_environment():
        os.environ.update(_variables)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
