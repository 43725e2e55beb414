"""Parses a pickle, of any protocol, into inert nodes. Nothing is imported, called or hashed.

Python's own unpickler will not do even with `find_class` replaced: it allocates whatever a length
or a memo index claims, hashes keys of any depth, and loads every array whole.
Specification: the `pickletools` module.
"""

from __future__ import annotations

import codecs
import struct
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from dltensor.formats.torch.nodes import DICT, Call, Global, Long
from dltensor.formats.torch.storages import Storage
from dltensor.model import limits
from dltensor.model.errors import DamagedError, DltError, LimitError, TruncatedError

# Says what a persistent id stands for.
Resolver: TypeAlias = Callable[[Any], Any]

_FIRST_READ, _LONGEST_READ = 1 << 12, 1 << 20
# What is longer stays in the file.
_SHORT_BYTES = 1024
_BYTES_PER_STEP = 32
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_STOP, _LONG_BINPUT, _BINGET, _BININT1 = b".rhK"
_uint32_at = struct.Struct("<I").unpack_from


class Ledger:
    """What all the pickles of one file name, and the steps that they take.

    A step can make an object, and a deflated pickle can have a thousand for each byte of the file.
    """

    def __init__(self, file_nbytes: int) -> None:
        self.globals: dict[str, Global] = {}
        self.steps = 0
        self.limit = limits.Limit("the pickle's step count", min(2**20 + 4 * file_nbytes, 10**8))


class Unpickler:
    """Reads pickles, and the raw fields between them, one after another from `storage`."""

    def __init__(self, storage: Storage, ledger: Ledger, *, is_the_file: bool = False) -> None:
        self.storage, self.ledger, self._is_the_file = storage, ledger, is_the_file
        self.skipped_nbytes = 0
        self._held, self._held_at, self._at = b"", 0, 0
        self._ahead = _FIRST_READ

    @property
    def position(self) -> int:
        return self._held_at + self._at

    @property
    def left(self) -> int:
        return max(self.storage.nbytes - self.position, 0)

    def take(self, nbytes: int, what: str = "the pickle") -> bytes:
        at = self._at
        if at + nbytes > len(self._held):
            self._hold(nbytes, what)
            at = 0
        self._at = at + nbytes
        return self._held[at : at + nbytes]

    def peek(self) -> bytes:
        """The next byte, if there is one."""
        byte = self.take(1) if self.left else b""
        self._at -= len(byte)
        return byte

    def skip(self, nbytes: int, what: str) -> int:
        """Step over data, and return where it began."""
        if self._is_the_file:  # whose source may let `check` go on past a cut
            self.storage.source.require(self.position + nbytes, what)
        else:
            self._require(nbytes, what)
        self._at += nbytes
        self.skipped_nbytes += nbytes
        if self._at > len(self._held):
            self._ahead = _FIRST_READ
        return self.position - nbytes

    def _require(self, nbytes: int, what: str) -> None:
        if nbytes > self.left:
            raise TruncatedError(
                f"truncated: {what} ends at byte {self.position + nbytes:,} of "
                f"{self.storage.nbytes:,} ({nbytes - self.left:,} missing); "
                "the download or copy may be incomplete",
                needed=self.position + nbytes if self._is_the_file else 0,
            )

    def _hold(self, nbytes: int, what: str) -> None:
        self._require(nbytes, what)
        kept, storage = self._held[self._at :], self.storage
        more = min(max(nbytes, self._ahead), self.left) - len(kept)
        fresh = storage.source.read(storage.start + self.position + len(kept), more)
        self._held, self._held_at, self._at = kept + fresh, self.position, 0
        self._ahead = min(self._ahead * 4, _LONGEST_READ)

    def load(self, resolve: Resolver | None = None) -> Any:
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._resolve = resolve
        ledger, most, memo, code = self.ledger, self.ledger.limit.most, self._memo, 0
        try:
            while (steps := ledger.steps + 1) <= most:
                ledger.steps, held, at = steps, self._held, self._at
                if at + 5 > len(held):
                    code = self._byte()
                # These three are half of a checkpoint's opcodes, so they are spared the calls.
                elif (code := held[at]) == _LONG_BINPUT:
                    memo[_uint32_at(held, at + 1)[0]], self._at = self._stack[-1], at + 5
                    continue
                elif code in (_BINGET, _BININT1):
                    self._stack.append(memo[held[at + 1]] if code == _BINGET else held[at + 1])
                    self._at = at + 2
                    continue
                else:
                    self._at = at + 1
                if code == _STOP:
                    return self._stack.pop()
                _OPCODES[code](self)
            ledger.limit.check(steps)
        except DltError:
            raise
        except (LookupError, ValueError, TypeError):
            problem = "does not fit what comes before it" if code in _OPCODES else "is unknown"
            raise DamagedError(
                f"damaged pickle: opcode {code:#04x}, near byte {self.position:,}, {problem}"
            ) from None
        finally:
            del self._stack, self._outer, self._memo

    def _byte(self) -> int:
        return self.take(1)[0]

    def _number(self, width: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(width), "little", signed=signed)

    def _line(self, most: int = _SHORT_BYTES) -> bytes:
        while (end := self._held.find(b"\n", self._at)) < 0:
            have = max(len(self._held) - self._at, 0)
            if have > most:
                break
            self._hold(max(min(2 * have, self.left), have + 1), "the pickle")
        if not 0 <= end - self._at <= most:
            raise LimitError(f"a line of the pickle is over the limit of {most:,} bytes")
        self.ledger.steps += (end - self._at) // _BYTES_PER_STEP
        return self.take(end + 1 - self._at)[:-1].removesuffix(b"\r")

    def _long_line(self) -> bytes:
        """Protocol 0 spells text and arrays so, with no length by which to step over them."""
        steps_left = max(self.ledger.limit.most - self.ledger.steps, 0)
        return self._line(min(limits.HEADER_BYTES.most, steps_left * _BYTES_PER_STEP))

    def _push(self, node: Any) -> None:
        self._stack.append(node)

    def _last(self, count: int) -> tuple[Any, ...]:
        if len(self._stack) < count:
            raise IndexError
        nodes = tuple(self._stack[-count:])
        del self._stack[-count:]
        return nodes

    def _mark(self) -> None:
        self._outer.append(self._stack)
        self._stack = []

    def _marked(self) -> list[Any]:
        nodes, self._stack = self._stack, self._outer.pop()
        return nodes

    def _counted(self, width: int, kind: str, decode: Callable[[bytes], Any]) -> None:
        nbytes = self._number(width)
        if nbytes > _SHORT_BYTES:
            self._push(Long(kind, self.storage, self.skip(nbytes, "the pickle"), nbytes))
        else:
            self.ledger.steps += nbytes // _BYTES_PER_STEP
            self._push(decode(self.take(nbytes)))

    def _text_integer(self) -> None:
        line = self._line()
        self._push(line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L")))

    def _quoted(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            self._push(_old_text(codecs.escape_decode(self._long_line()[1:-1])[0]))

    def _global(self, module: Any, name: Any) -> Global:
        if type(module) is not str or type(name) is not str or len(module + name) > _SHORT_BYTES:
            raise TypeError
        dotted = f"{_PYTHON_2_MODULES.get(module, module)}.{name}"
        return self.ledger.globals.setdefault(dotted, Global(dotted))

    def _named_global(self) -> Global:
        return self._global(_old_text(self._line()), _old_text(self._line()))

    def _call(self, function: Any, args: Any, keywords: Any = None) -> None:
        if type(args) is not tuple:
            raise TypeError
        if type(function) is Global:
            self._push(Call(function.name, args, appended=None if keywords is None else [keywords]))
        else:  # the result of another call
            self._push(Call("a computed function", (function, args, keywords)))

    def _object(self) -> None:
        kind, *args = self._marked()
        self._call(kind, tuple(args))

    def _build(self) -> None:
        state = self._stack.pop()
        if type(target := self._stack[-1]) is Call:
            target.state = state

    def _append(self, nodes: list[Any]) -> None:
        target = self._stack[-1]
        if type(target) is Call:
            target.appended = target.appended or []
            target = target.appended
        list.extend(target, nodes)

    def _set_items(self, nodes: list[Any]) -> None:
        if type(target := self._stack[-1]) is not Call or len(nodes) % 2:
            raise TypeError
        target.items = target.items or []
        target.items += nodes

    def _dict(self) -> None:
        nodes = self._marked()
        self._push(Call(DICT))
        self._set_items(nodes)

    def _put(self, index: int) -> None:
        if not 0 <= index < 1 << 32:  # wider ones can be chosen to collide
            raise ValueError
        self._memo[index] = self._stack[-1]

    def _persistent(self, identifier: Any) -> None:
        if self._resolve is None:
            raise ValueError
        self._push(self._resolve(identifier))


def _old_text(raw: bytes) -> str:
    """Python 2 had one type for text and data. Encoding the same way gives the bytes back."""
    return raw.decode(errors="surrogateescape")


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogatepass")


def _counted(width: int, kind: str, decode: Callable[[bytes], Any]) -> Callable[[Unpickler], None]:
    return lambda u: u._counted(width, kind, decode)


_integer = partial(int.from_bytes, byteorder="little", signed=True)

# By pickletools' names. Sets become lists.
_BY_CHARACTER: dict[str, Callable[[Unpickler], object]] = {
    "\x80": lambda u: u.take(1),  # PROTO
    "\x95": lambda u: u.take(8),  # FRAME
    "(": Unpickler._mark,  # MARK
    "0": lambda u: u._stack.pop() if u._stack else u._marked(),  # POP
    "1": Unpickler._marked,  # POP_MARK
    "2": lambda u: u._push(u._stack[-1]),  # DUP
    "N": lambda u: u._push(None),  # NONE
    "\x88": lambda u: u._push(True),  # NEWTRUE
    "\x89": lambda u: u._push(False),  # NEWFALSE
    "I": Unpickler._text_integer,  # INT
    "L": Unpickler._text_integer,  # LONG
    "K": lambda u: u._push(u._byte()),  # BININT1
    "M": lambda u: u._push(u._number(2)),  # BININT2
    "J": lambda u: u._push(u._number(4, signed=True)),  # BININT
    "\x8a": _counted(1, "integer", _integer),  # LONG1
    "\x8b": _counted(4, "integer", _integer),  # LONG4
    "F": lambda u: u._push(float(u._line())),  # FLOAT
    "G": lambda u: u._push(*struct.unpack(">d", u.take(8))),  # BINFLOAT
    "S": Unpickler._quoted,  # STRING
    "U": _counted(1, "bytes", _old_text),  # SHORT_BINSTRING
    "T": _counted(4, "bytes", _old_text),  # BINSTRING
    "V": lambda u: u._push(u._long_line().decode("raw-unicode-escape")),  # UNICODE
    "\x8c": _counted(1, "text", _text),  # SHORT_BINUNICODE
    "X": _counted(4, "text", _text),  # BINUNICODE
    "\x8d": _counted(8, "text", _text),  # BINUNICODE8
    "C": _counted(1, "bytes", bytes),  # SHORT_BINBYTES
    "B": _counted(4, "bytes", bytes),  # BINBYTES
    "\x8e": _counted(8, "bytes", bytes),  # BINBYTES8
    "\x96": _counted(8, "bytes", bytes),  # BYTEARRAY8
    ")": lambda u: u._push(()),  # EMPTY_TUPLE
    "\x85": lambda u: u._push(u._last(1)),  # TUPLE1
    "\x86": lambda u: u._push(u._last(2)),  # TUPLE2
    "\x87": lambda u: u._push(u._last(3)),  # TUPLE3
    "t": lambda u: u._push(tuple(u._marked())),  # TUPLE
    "]": lambda u: u._push([]),  # EMPTY_LIST
    "\x8f": lambda u: u._push([]),  # EMPTY_SET
    "l": lambda u: u._push(u._marked()),  # LIST
    "\x91": lambda u: u._push(u._marked()),  # FROZENSET
    "a": lambda u: u._append([u._stack.pop()]),  # APPEND
    "e": lambda u: u._append(u._marked()),  # APPENDS
    "\x90": lambda u: u._append(u._marked()),  # ADDITEMS
    "}": lambda u: u._push(Call(DICT)),  # EMPTY_DICT
    "d": Unpickler._dict,  # DICT
    "s": lambda u: u._set_items(list(u._last(2))),  # SETITEM
    "u": lambda u: u._set_items(u._marked()),  # SETITEMS
    "p": lambda u: u._put(int(u._line())),  # PUT
    "q": lambda u: u._put(u._byte()),  # BINPUT
    "r": lambda u: u._put(u._number(4)),  # LONG_BINPUT
    "\x94": lambda u: u._put(len(u._memo)),  # MEMOIZE
    "g": lambda u: u._push(u._memo[int(u._line())]),  # GET
    "h": lambda u: u._push(u._memo[u._byte()]),  # BINGET
    "j": lambda u: u._push(u._memo[u._number(4)]),  # LONG_BINGET
    "c": lambda u: u._push(u._named_global()),  # GLOBAL
    "\x93": lambda u: u._push(u._global(*u._last(2))),  # STACK_GLOBAL
    "\x82": lambda u: u._push(u._global("copyreg", f"extension_{u._number(1)}")),  # EXT1
    "\x83": lambda u: u._push(u._global("copyreg", f"extension_{u._number(2)}")),  # EXT2
    "\x84": lambda u: u._push(u._global("copyreg", f"extension_{u._number(4)}")),  # EXT4
    "R": lambda u: u._call(*u._last(2)),  # REDUCE
    "\x81": lambda u: u._call(*u._last(2)),  # NEWOBJ
    "\x92": lambda u: u._call(*u._last(3)),  # NEWOBJ_EX
    "i": lambda u: u._call(u._named_global(), tuple(u._marked())),  # INST
    "o": Unpickler._object,  # OBJ
    "b": Unpickler._build,  # BUILD
    "P": lambda u: u._persistent(_old_text(u._line())),  # PERSID
    "Q": lambda u: u._persistent(u._stack.pop()),  # BINPERSID
}
_OPCODES = {ord(character): action for character, action in _BY_CHARACTER.items()}
