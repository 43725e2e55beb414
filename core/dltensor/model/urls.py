"""Telling URLs from paths, and showing them without their secrets."""

from __future__ import annotations

import os
import re

STREAM = "-"
# In `abfs://container@account/path`, what looks like a user is the container.
AZURE_SCHEMES = ("abfs", "abfss", "az")

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{1,30}"
# A password may hold a slash; what follows a colon is a port only if it is digits.
# In a chain of URLs, `::` and a scheme start the next link.
_LOGIN = re.compile(rf"://([^/?#]*|[^/?#:@\[]*:(?![0-9]*(?:[/?#]|$)|:{_SCHEME}://)[^@]*)@")


def is_url(path: str) -> bool:
    """Return whether `path` is a URL. An existing file never is, so it cannot cause a request."""
    return bool(re.match(rf"({_SCHEME}::)*{_SCHEME}://", path)) and not os.path.lexists(path)


def login_of(url: str) -> str:
    """Return the URL's `user:password`, or an empty string."""
    found = _LOGIN.search(url)
    return found[1] if found else ""


def shown(path: str) -> str:
    """Return `path` without a URL's login and query, either of which may be a credential.

    In an object store's key, `#` and a `?` that starts no `name=value` are ordinary characters.
    """
    if "://" not in path:
        return path
    path = _LOGIN.sub(_without_login, path)
    return re.sub(r"[?#].*" if is_web(path) else r"\?[^/]*=.*", "", path, flags=re.DOTALL)


def _without_login(login: re.Match[str]) -> str:
    scheme = login.string[: login.start()].rpartition("::")[2].lower()
    return f"://{login[1].partition(':')[0]}@" if scheme in AZURE_SCHEMES else "://"


def with_login_of(url: str, path: str) -> str:
    """Put the login back in a `path` that was derived from `shown(url)`."""
    head = url[: max((login.end() for login in _LOGIN.finditer(url)), default=0)]
    is_derived = path.startswith(shown(head)) and not path.startswith(head)
    return head + path.removeprefix(shown(head)) if is_derived else path


def is_web(url: str) -> bool:
    return bool(re.search(r"(?i)(^|::)(https?|hf)://", url))


def scrubbed(text: str) -> str:
    """Return `text`, such as a library's error, with `shown` applied to each URL in it."""
    return re.sub(rf"{_SCHEME}://\S*[^\s'\":;,.)]", lambda url: shown(url[0]), text)
