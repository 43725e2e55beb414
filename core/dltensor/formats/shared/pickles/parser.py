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

from dltensor.files.source import Cursor, SourceView
from dltensor.formats.shared.pickles.nodes import DICT, Call, Global, Long, is_foreign
from dltensor.formats.shared.pickles.storages import Storage
from dltensor.model import limits
from dltensor.model.errors import DamagedError, DltError, LimitError, TruncatedError

# Returns the node that a persistent id stands for.
Resolver: TypeAlias = Callable[[Any], Any]

# Longer text, bytes and integers are not loaded, and become `Long` nodes.
_SHORT_BYTES = 1024
# Listing compares a pickle's checksum unless that means reading more arrays than this.
_MOST_SKIPPED_BYTES = 16 << 20
_BYTES_PER_STEP, _USUAL_TEXT_BYTES = 32, 128
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_WHAT = "the pickle"
_STOP = ord(".")
# NONE, NEWTRUE, NEWFALSE and EMPTY_TUPLE
_CONSTANTS = {0x4E: None, 0x88: True, 0x89: False, 0x29: ()}
# BINGET and MARK, which come early in a tensor. Long lists of other things have few of them.
_TENSOR_OPCODES = frozenset(b"h(")
_uint32_at = struct.Struct("<I").unpack_from

_integer = partial(int.from_bytes, byteorder="little", signed=True)


class Ledger:
    """The globals that the pickles of one file name, and the number of steps that they take.

    A step can make an object, and a deflated pickle can have a thousand for each byte of the file.
    """

    def __init__(self, file_nbytes: int) -> None:
        self.globals: dict[str, Global] = {}
        self.file_nbytes, self.steps = file_nbytes, 0
        self.limit = limits.Limit("the pickle's step count", min(2**20 + 4 * file_nbytes, 10**8))

    def foreign_globals(self, scripted: bool = False) -> list[str]:
        """Return the names of the globals that `torch.load` does not allow by default."""
        return sorted(name for name in self.globals if is_foreign(name, scripted))


class _Member(SourceView):
    """A part of the file. Reading past its end does not mean that the whole file is short."""

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise TruncatedError(f"truncated: {what} ends at byte {end:,} of {self.size:,}")


class Unpickler(Cursor):
    """Reads pickles, and the raw fields between them, one after another from `storage`."""

    def __init__(self, storage: Storage, ledger: Ledger, *, is_the_file: bool = False) -> None:
        source = storage.source
        super().__init__(source if is_the_file else _Member(source, storage.start, storage.nbytes))
        self.storage, self.ledger, self.skipped_nbytes = storage, ledger, 0

    def peek(self) -> bytes:
        """Return the next byte, if there is one."""
        byte = self.take(1, _WHAT) if self.left else b""
        self.position -= len(byte)
        return byte

    def verify(self) -> None:
        """Compare the storage's checksum, unless that means reading large arrays."""
        if self.skipped_nbytes <= _MOST_SKIPPED_BYTES:
            self.storage.source.verify()

    def after_build(self, node: Call) -> None:
        """Read what follows an object's state, in a dialect of pickle that has anything there."""

    def load(self, resolve: Resolver | None = None) -> Any:
        self._stack: list[Any] = []
        self._outer: list[list[Any]] = []
        # Indexes mostly count up from 0, and a list takes a tenth of a dict's memory.
        self._memo: list[Any] = []
        self._scattered: dict[int, Any] = {}
        self._resolve = resolve
        ledger, code = self.ledger, 0
        try:
            while True:
                ledger.steps += 1
                if ledger.steps > ledger.limit.most:
                    ledger.limit.check(ledger.steps)
                if (at := self.position - self.base) < len(self.held):
                    code = self.held[at]
                    self.position += 1
                else:
                    code = self._byte()
                if code == _STOP:
                    return self._stack.pop()
                _OPCODES[code](self)
                if code in _TENSOR_OPCODES:
                    self._run_usual()
        except DltError:
            raise
        except (LookupError, ValueError, TypeError):
            problem = "does not fit what comes before it" if code in _OPCODES else "is unknown"
            raise DamagedError(
                f"damaged pickle: opcode {code:#04x}, near byte {self.position:,}, {problem}"
            ) from None
        finally:
            del self._stack, self._outer, self._memo, self._scattered

    def _run_usual(self) -> None:
        """Run the usual cases of the opcodes that spell tensors, with no call for each.

        It stops before anything else, and before a fault, which `_OPCODES` then meets again. So a
        branch must fail before it changes anything.
        """
        held, at = self.held, self.position - self.base
        stack, outer, memo = self._stack, self._outer, self._memo
        end = len(held) - 5 - _USUAL_TEXT_BYTES  # whatever starts before it is held whole
        steps, is_dense = 0, not self._scattered
        try:
            while at < end:
                code = held[at]
                if code == 0x72:  # LONG_BINPUT
                    if _uint32_at(held, at + 1)[0] != len(memo) or not is_dense:
                        break
                    memo.append(stack[-1])
                    at += 5
                elif code == 0x68:  # BINGET
                    stack.append(memo[held[at + 1]])
                    at += 2
                elif code == 0x4B:  # BININT1
                    stack.append(held[at + 1])
                    at += 2
                elif code == 0x28:  # MARK
                    outer.append(stack)
                    stack = []
                    at += 1
                elif code == 0x74:  # TUPLE
                    outer[-1].append(tuple(stack))
                    stack = outer.pop()
                    at += 1
                elif code == 0x52 and type(stack[-2]) is Global and type(stack[-1]) is tuple:
                    stack[-1] = Call(stack[-2].name, stack.pop())  # REDUCE
                    at += 1
                elif code == 0x58 and (nbytes := _uint32_at(held, at + 1)[0]) < _USUAL_TEXT_BYTES:
                    stack.append(held[at + 5 : at + 5 + nbytes].decode())  # BINUNICODE
                    at += 5 + nbytes
                    steps += nbytes // _BYTES_PER_STEP
                elif code == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                    at += 1
                elif code == 0x86:  # TUPLE2
                    stack[-1] = (stack[-2], stack.pop())
                    at += 1
                elif code in _CONSTANTS:
                    stack.append(_CONSTANTS[code])
                    at += 1
                elif code == 0x51 and self._resolve:  # BINPERSID
                    stack[-1] = self._resolve(stack[-1])
                    at += 1
                elif code == 0x4D:  # BININT2
                    stack.append(held[at + 1] | held[at + 2] << 8)
                    at += 3
                else:
                    break
                steps += 1
        except (LookupError, ValueError, TypeError):
            pass
        self.position, self._stack = self.base + at, stack
        self.ledger.steps += steps

    def _byte(self) -> int:
        return self.take(1, _WHAT)[0]

    def _number(self, width: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(width, _WHAT), "little", signed=signed)

    def _line(self, most: int = _SHORT_BYTES) -> bytes:
        at = self.hold(1, _WHAT)
        while (end := self.held.find(b"\n", at)) < 0 and (have := len(self.held) - at) <= most:
            at = self.hold(max(min(2 * have, self.left), have + 1), _WHAT)
        if not 0 <= end - at <= most:
            raise LimitError(f"a line of the pickle is over the limit of {most:,} bytes")
        self.ledger.steps += (end - at) // _BYTES_PER_STEP
        return self.take(end + 1 - at, _WHAT)[:-1].removesuffix(b"\r")

    def _long_line(self) -> bytes:
        """Read text or an array in protocol 0, which gives no length by which to skip it."""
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
            self._push(Long(kind, self.storage, self.skip(nbytes, _WHAT), nbytes))
            self.skipped_nbytes += nbytes
        else:
            self.ledger.steps += nbytes // _BYTES_PER_STEP
            self._push(decode(self.take(nbytes, _WHAT)))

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
            self.after_build(target)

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
        if index > len(self._memo):
            self._scattered[index] = self._stack[-1]
        else:
            self._memo[index : index + 1] = [self._stack[-1]]
            self._scattered.pop(index, None)

    def _get(self, index: int) -> None:
        self._push(self._memo[index] if 0 <= index < len(self._memo) else self._scattered[index])

    def _persistent(self, identifier: Any) -> None:
        if self._resolve is None:
            raise ValueError
        self._push(self._resolve(identifier))


def _old_text(raw: bytes) -> str:
    """Decode a Python 2 string, which may be data. Encoding the same way gives the bytes back."""
    return raw.decode(errors="surrogateescape")


def _text(raw: bytes) -> str:
    return raw.decode(errors="surrogatepass")


def _counted(width: int, kind: str, decode: Callable[[bytes], Any]) -> Callable[[Unpickler], None]:
    return lambda u: u._counted(width, kind, decode)


# By pickletools' names. Sets become lists.
_BY_CHARACTER: dict[str, Callable[[Unpickler], object]] = {
    "\x80": lambda u: u.take(1, _WHAT),  # PROTO
    "\x95": lambda u: u.take(8, _WHAT),  # FRAME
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
    "G": lambda u: u._push(*struct.unpack(">d", u.take(8, _WHAT))),  # BINFLOAT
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
    "\x94": lambda u: u._put(len(u._memo) + len(u._scattered)),  # MEMOIZE
    "g": lambda u: u._get(int(u._line())),  # GET
    "h": lambda u: u._get(u._byte()),  # BINGET
    "j": lambda u: u._get(u._number(4)),  # LONG_BINGET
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
