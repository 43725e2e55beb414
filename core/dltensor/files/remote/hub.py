"""The Hugging Face Hub: `hf://[TYPE/]OWNER/NAME[@REVISION][/FILE]`, read at one commit.

huggingface_hub parses names, supplies the endpoint and the token, finds the commit and lists
folders. Files are read as from any web server, since its own file system resolves each range anew.
A mirror may serve files and no API. The commit is then the first that a reply names.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from dltensor.files.remote import proxies
from dltensor.files.remote.base import Result, TransientError
from dltensor.files.remote.web import FIRST_BYTES, HttpFileSystem, RefusedError, UntrustedError
from dltensor.model import urls
from dltensor.model.errors import (
    IoError,
    MissingPackageError,
    NotFoundError,
    UnsupportedError,
    UsageError,
)
from dltensor.model.install import install_hint
from dltensor.model.lazy import require

# A repository's type and name, and a revision as it was typed.
_Revision: TypeAlias = tuple[str, str, str]
# What is directly inside a folder: the size of each file, and None for each folder.
_Listing: TypeAlias = dict[str, int | None]

# Carries the commit to another process. Like any fragment, it is left out where a URL is shown.
_PIN = "#commit="
_NO_API_STATUSES = (404, 405, 410, 501)
_TIMEOUT_S = 60

_commits_of_jobs: WeakKeyDictionary[ExitStack, dict[_Revision, str]] = WeakKeyDictionary()


def pinned(url: str, job: ExitStack) -> str:
    """Return `url` with the commit at which `job` has opened it, if one is known."""
    commit = urls.is_url(url) and _commits_of_jobs.get(job, {}).get(_revision_in(url))
    return urls.shown(url) + _PIN + commit if commit else url


class HubFileSystem(HttpFileSystem):
    """One repository. Until `job` closes, its revision stands for the same commit."""

    denial_advice = "it may be private, gated or misspelt; set HF_TOKEN or run `hf auth login`"

    def __init__(self, url: str, job: ExitStack) -> None:
        super().__init__("")
        self._library = require("huggingface_hub", "hf://")
        settings = require("huggingface_hub.constants", "hf://")
        if settings.HF_HUB_OFFLINE:
            raise UsageError("HF_HUB_OFFLINE is set, and hf:// does not use the download cache")
        proxies.prepare_for_fork(settings.ENDPOINT)
        self._revision = _revision_in(url)
        self._commits = _commits_of_jobs.setdefault(job, {})
        job.callback(self._commits.clear)
        if commit := url.partition(_PIN)[2]:
            self._commits[self._revision] = commit
        self._api = self._library.HfApi()
        self._listings: dict[str, _Listing] = {}
        self._has_sought_commit, self._can_list = False, True
        if login := self._library.utils.build_hf_headers().get("authorization"):

            def sign(request: Any) -> Any:
                request.headers["Authorization"] = login
                return request

            self._auth = sign

    @property
    def _commit(self) -> str | None:
        return self._commits.get(self._revision)

    def _where(self, path: str) -> dict[str, str]:
        """Return the library's keywords for the repository, at its commit if one is to be had."""
        kind, repository, revision = self._revision
        where = {"repo_type": kind, "repo_id": repository}
        if not self._commit and not self._has_sought_commit:
            ask = partial(self._api.repo_info, **where, revision=revision, timeout=_TIMEOUT_S)
            with suppress(RefusedError):  # a refusal that matters shows when a file is read
                if (info := self._ask(ask, path)) and info.sha:
                    self._commits.setdefault(self._revision, info.sha)
            self._has_sought_commit = True
        return where | {"revision": self._commit or revision}

    def _ask(self, question: Callable[[], Result], path: str) -> Result | None:
        """Return the API's answer, with retries, or None if the library finds no such API."""

        def attempt() -> Result | None:
            try:
                return question()
            except self._library.errors.HfHubHTTPError as error:
                reply = error.response
                if reply.status_code in _NO_API_STATUSES and "X-Error-Code" not in reply.headers:
                    return None
                raise self._status_error(reply, path) from None
            except (KeyError, TypeError, ValueError):  # some other page, where JSON was due
                return None

        try:
            return self._retried(attempt, path)
        except UntrustedError:  # the library ignores REQUESTS_CA_BUNDLE, so files may still be read
            return None

    def url_of(self, path: str) -> str:
        return str(self._library.hf_hub_url(filename=_name_in(path), **self._where(path)))

    def _check_origin(self, response: Any) -> None:
        for reply in (*response.history, response):
            commit = reply.headers.get("X-Repo-Commit")
            if commit and not self._commit:
                self._listings.clear()  # they may be of an earlier commit
            if commit and commit != self._commits.setdefault(self._revision, commit):
                raise TransientError(
                    f"the server answered from commit {commit}, not {self._commit}"
                )

    def _status_error(self, response: Any, path: str) -> Exception:
        code = response.headers.get("X-Error-Code")
        if response.status_code == 404 and code in ("RevisionNotFound", "RepoNotFound"):
            if self._commit:  # an absent file could pass for a chunk of fill values
                return IoError(f"cannot read: the Hub no longer has commit {self._commit}", path)
            if code == "RevisionNotFound":
                return NotFoundError(f'the repository has no revision "{self._revision[2]}"', path)
            return NotFoundError(f"no such repository: {self.denial_advice}", path)
        return super()._status_error(response, path)

    def _first_address(self, path: str) -> str | None:
        folder, _, name = _name_in(path).rpartition("/")
        size = self._listings.get(folder, {}).get(name)
        if self._commit and size is not None and size <= FIRST_BYTES:
            return None  # one range is all of it
        try:
            return self.redirect_of(path, "HEAD")
        except RefusedError:
            return self.redirect_of(path, "GET")

    def close(self) -> None:
        if self._commit:
            self.changes = None  # a commit's files cannot change
        super().close()

    def is_folder(self, path: str) -> bool:
        self._where(path)  # `exists` would take an unknown revision for an absent file
        folder, _, name = (inner := _name_in(path)).rpartition("/")
        if not inner or inner in self._listings:
            return True
        if folder in self._listings:
            return False
        # Trying it as a file first spares a large repository its listing.
        if not super().is_folder(path) and self.exists(path):
            return False
        self._list(path)
        if self._can_list:
            return inner in self._listings
        return "." not in name or super().is_folder(path)

    def names(self, folder: str) -> list[str]:
        if (inner := _name_in(folder)) not in self._listings:
            self._list(folder)
        if not self._can_list:
            raise UnsupportedError("the hub does not list this folder", folder)
        return sorted(self._listings.get(inner, ()))

    def _list(self, folder: str) -> None:
        """Add the listings of `folder` and of all the folders below it, if it exists."""
        top, where = _name_in(folder), self._where(folder)

        def tree() -> list[Any]:
            try:
                return list(self._api.list_repo_tree(path_in_repo=top, recursive=True, **where))
            except self._library.errors.EntryNotFoundError:
                return []

        entries = self._ask(tree, folder) if self._can_list else None
        self._can_list = entries is not None
        found: dict[str, _Listing] = {}
        for entry in entries or ():
            path, size = entry.path, getattr(entry, "size", None)
            while len(path) > len(top):
                path, _, name = path.rpartition("/")
                found.setdefault(path, {})[name], size = size, None
        self._listings.update(found)


def _parse(url: str) -> Any:
    if not hasattr(library := require("huggingface_hub", "hf://"), "parse_hf_uri"):
        raise MissingPackageError(install_hint("hf://", "huggingface_hub", upgrade=True))
    # The library knows a revision with slashes only under refs/pr and refs/convert.
    rest = re.sub(r"@refs/(\w+)/", r"@refs%2F\1%2F", urls.shown(url).partition("://")[2], count=1)
    try:
        return library.parse_hf_uri(f"hf://{rest}")
    except ValueError:
        raise UsageError("write it as hf://OWNER/MODEL or hf://OWNER/MODEL/FILE", url) from None


def _name_in(url: str) -> str:
    """Return the path within the repository, with no slash at either end."""
    return unquote(_parse(url).path_in_repo)


def _revision_in(url: str) -> _Revision:
    if (uri := _parse(url)).is_bucket:
        raise UnsupportedError("the Hub's buckets are not read; download the files first", url)
    return uri.type, uri.id, uri.revision or "main"
