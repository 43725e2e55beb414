"""Finds the pickles in files and folders, whatever their format, and traces each.

A loader goes by no signature, so any file is tried as a pickle. It counts as one if its name or its
place says so, or if it gets as far as a call.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

from dltensor.files.filesystem import Folder
from dltensor.files.resolve import resolve
from dltensor.files.source import Source, SourceView
from dltensor.files.zip.reader import STORED, ZipArchive
from dltensor.files.zip.salvage import TruncatedZip
from dltensor.formats.base import HEAD_BYTES, Input, ReadOptions
from dltensor.formats.builtin.torch import compressed
from dltensor.formats.registry import FORMATS
from dltensor.formats.safety.trace import Trace, Tracer, follow
from dltensor.formats.shared import npy
from dltensor.formats.shared.pickles import legacy, nodes
from dltensor.formats.shared.pickles.parser import Ledger
from dltensor.formats.shared.pickles.storages import Storage, open_member
from dltensor.model import limits, shared_names, urls
from dltensor.model.errors import DamagedError, DltError, TruncatedError, UnsupportedError

_NAMED_AS_PICKLE = re.compile(
    r"(?is).*(\.(pkl|pickle|joblib|dill|pt|pth|ckpt|pdparams|pdopt)(\.(gz|bz2|xz|lzma|lz4|zst|z))?"
    r"|(pytorch_model[^/]*|adapter_model|training_args)\.bin)"
)
_NAMED_AS_HOLDER = re.compile(r"(?is).*\.(npy|npz|bin|zip|tar)")
_NAMED_AS_PACKED = re.compile(r"(?is).*\.((npy|npz|tar|zip)\.(gz|bz2|xz|zst|lz4)|tgz|7z|rar)")
_STORAGE = re.compile(r"(?s).*/data/\d+")
_STARTS_AS_PICKLE = re.compile(rb"\x93NUMPY|\x80[\x02-\x05]")
_CLUTTER = re.compile(r"(?s)__MACOSX/.*/?\._[^/]*")
_NPY_OF_NUMBERS = re.compile(rb"\{'descr': '[|<>][biufc]\d+', [^:]+: \w+, 'shape': [(\d, )]+\}\s*")
_DEPTH = limits.Limit("the depth of archives within archives", 4)
_FILES = limits.Limit("the number of files in the folder", 100_000)


class PickleSearch:
    """The traces of the pickles found so far, by file, or by `FILE: MEMBER` in an archive."""

    def __init__(self) -> None:
        self.traces: dict[str, Trace] = {}
        self._searched: set[str] = set()

    @property
    def foreign_globals(self) -> set[str]:
        names = set().union(*(trace.globals for trace in self.traces.values()))
        return {name for name in names if nodes.is_foreign(name, scripted=True)}

    def add_file(self, file: Input) -> None:
        """Search an open file. Damage is noted in its trace, and not raised."""
        if file.path in self._searched:
            return
        self._searched.add(file.path)
        place, ledger = urls.shown(file.path), Ledger(file.source.size)
        is_pickle = _is_pickle(file)
        with self._noting(place):
            if is_pickle and (pieces := compressed.pieces_of(file)):
                with compressed.Unpacked(file, _up_to_a_fault(pieces)) as plain:
                    self._search(place, plain, is_pickle, ledger)
            elif _NAMED_AS_PACKED.fullmatch(file.name):
                self._doubt(place, "it is compressed")
            else:
                self._search(place, file.source, is_pickle, ledger)

    def add_names(self, place: str, names: Iterable[str]) -> None:
        """Note the globals that a reader met. One that no trace has is from a pickle not found."""
        if missed := set(names) - self.foreign_globals:
            trace = self.traces.setdefault(place, Trace())
            trace.globals |= missed
            trace.unjudged |= missed

    def add_folder(self, path: str, resources: ExitStack) -> None:
        """Search the rest of the files at any depth, if `path` is a folder that can be listed."""
        if path == urls.STREAM or path.startswith(shared_names.SCHEME):
            return
        fs, resolved = resolve(path, resources)
        if not fs.is_folder(resolved):
            return
        with self._noting(urls.shown(path)):
            for count, each in enumerate(self._files_in(Folder(fs, resolved), set())):
                _FILES.check(count)
                if each not in self._searched:
                    with self._noting(urls.shown(each)), ExitStack() as opened:
                        self.add_file(Input(each, opened, ReadOptions(), fs))

    def _files_in(self, folder: Folder, seen: set[str]) -> Iterator[str]:
        """Yield the paths below a folder, but for hidden folders, such as git's, and stores."""
        if (real := folder.fs.real_path(folder.path)) in seen:
            return
        seen.add(real)
        try:
            names = folder.names()
        except UnsupportedError:  # a web server does not list its folders
            return
        if not set(names).isdisjoint(FORMATS["zarr"].store_marks):
            names = [name for name in names if _may_hold_pickles(name)]
        for name in names:
            path = folder.fs.join(folder.path, name)
            if not folder.fs.is_folder(path):
                yield path
            elif not name.startswith("."):
                with self._noting(urls.shown(path)):
                    yield from self._files_in(Folder(folder.fs, path), seen)

    @contextlib.contextmanager
    def _noting(self, place: str) -> Iterator[None]:
        """Turn a fault into a doubt about `place`, so that the search goes on."""
        try:
            yield
        except DltError as fault:
            self._doubt(place, fault.detail)

    def _doubt(self, place: str, why: str) -> None:
        self.traces.setdefault(place, Trace()).doubts.add(f"not all of it was searched ({why})")

    def _search(
        self, place: str, source: Source, is_pickle: bool, ledger: Ledger, depth: int = 0
    ) -> None:
        with self._noting(place):
            _DEPTH.check(depth)
            head, whole = source.read(0, min(HEAD_BYTES, source.size)), source
            if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                while before := self._search_zip(place, source, ledger, depth):
                    source = SourceView(whole, 0, before)  # a .distcp is zips end to end
            elif head.startswith(npy.MAGIC):
                self._search_npy(place, source, ledger)
            else:
                is_tar = head[257:262] == b"ustar"
                if not (is_pickle or is_tar or head.startswith(b"\x80")):
                    ledger = Ledger(0)  # any run of letters is opcodes, so few steps are spent
                self._try(place, Storage(source), is_pickle and not is_tar, ledger)
                if is_tar:
                    self._search_tar(place, source, ledger, depth)

    def _try(
        self,
        place: str,
        storage: Storage,
        is_pickle: bool,
        ledger: Ledger,
        only_first: bool = False,
    ) -> int:
        """Trace what may be a pickle. Return its end, or 0 if it has none."""
        trace = self.traces.get(place) or Trace()
        end = follow(storage, ledger, trace, only_first=only_first)
        if is_pickle or trace.has_calls:
            self.traces[place] = trace
        return end and storage.start + end

    def _search_npy(self, place: str, source: Source, ledger: Ledger) -> None:
        """Trace the arrays of objects, among all that `np.save` has put one after another."""
        at = 0
        with contextlib.suppress(DamagedError, TruncatedError):  # np.load stops there too
            while source.read(at, len(npy.MAGIC)) == npy.MAGIC:
                text_at, data_at = npy.data_start(source, at)
                end = 0
                # numpy takes many spellings of a dtype of objects.
                if not _NPY_OF_NUMBERS.fullmatch(source.read(text_at, data_at - text_at)):
                    is_pickle = npy.pickle_start(source, at) is not None
                    end = self._try(place, Storage(source, data_at), is_pickle, ledger, True)
                if not 0 < (at := npy.parse(source, at)[1] or end) < source.size:
                    return

    def _search_zip(self, place: str, source: Source, ledger: Ledger, depth: int) -> int:
        """Search the last zip in a source, and return the number of bytes before it."""
        try:
            archive = ZipArchive(source)
        except (DamagedError, TruncatedError):
            archive = TruncatedZip(source)
            self._doubt(place, "the zip's directory cannot be read")
        for info in archive.members:
            if not (_STORAGE.fullmatch(info.filename) or _CLUTTER.fullmatch(info.filename)):
                with self._noting(f"{place}: {info.filename}"):
                    # A wrong checksum, or a false mark of encryption, does not stop every loader.
                    member = open_member(archive, info, info.compress_type != STORED)
                    # np.load goes by a member's first bytes, whatever its name.
                    head = member.source.read(member.start, min(member.nbytes, len(npy.MAGIC)))
                    if _may_hold_pickles(info.filename) or _STARTS_AS_PICKLE.match(head):
                        self._search_member(place, info.filename, member, ledger, depth)
                    member.source.drop_cache()
        return archive.nbytes_before if archive.nbytes_before < source.size else 0

    def _search_tar(self, place: str, source: Source, ledger: Ledger, depth: int) -> None:
        members = legacy.tar_members(source)
        if all(name in members for name in legacy.TAR_MEMBERS):
            trace = self.traces.setdefault(place, Trace())
            legacy.read_tar(*(Tracer(members[name], ledger, trace) for name in legacy.TAR_MEMBERS))
            return
        for name in filter(_may_hold_pickles, members):
            self._search_member(place, name, members[name], ledger, depth)
        self._doubt(place, "only the first members of a tar are looked at")

    def _search_member(
        self, place: str, name: str, member: Storage, ledger: Ledger, depth: int
    ) -> None:
        source = SourceView(member.source, member.start, member.nbytes)
        is_pickle = _is_named_as_pickle(name, source.read(0, min(source.size, 1)))
        self._search(f"{place}: {name}", source, is_pickle, ledger, depth + 1)


def _may_hold_pickles(name: str) -> bool:
    return bool(_NAMED_AS_PICKLE.fullmatch(name) or _NAMED_AS_HOLDER.fullmatch(name))


def _is_named_as_pickle(name: str, head: bytes) -> bool:
    return bool(_NAMED_AS_PICKLE.fullmatch(name)) or (
        name.endswith(".bin") and head.startswith(b"\x80")
    )


def _is_pickle(file: Input) -> bool:
    """Return whether a file is a pickle by its signature, or by its name if it has none."""
    with contextlib.suppress(DltError):
        if row := next((row for row in FORMATS.values() if row.recognizes(file)), None):
            return row.name == "torch"
    return _is_named_as_pickle(file.name, file.head)


def _up_to_a_fault(pieces: Iterator[bytes]) -> Iterator[bytes]:
    with contextlib.suppress(DamagedError, TruncatedError):
        yield from pieces
