"""Follows pickles opcode by opcode, and notes what each would import and call.

A loader makes each call as it meets it. So a call counts although its result is thrown away, or the
pickle breaks off after it.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any

from dltensor.formats.safety import known
from dltensor.formats.shared.pickles import legacy, nodes
from dltensor.formats.shared.pickles.joblib_objects import JoblibUnpickler
from dltensor.formats.shared.pickles.nodes import Call, Global
from dltensor.formats.shared.pickles.numpy_objects import Buffers, holds_objects
from dltensor.formats.shared.pickles.parser import _OPCODES, Ledger, Resolver
from dltensor.formats.shared.pickles.storages import Storage
from dltensor.model import limits
from dltensor.model.errors import DamagedError, DltError, IoError

_STOP, _BUILD = b".b"
_DEPTH = limits.Limit("the depth of pickles within pickles", 8)


@dataclass
class Trace:
    """What the pickles of one file or archive member would do.

    `unsafe` says what each such global does. `unjudged` has the globals that are known neither way,
    and `doubts` whatever else keeps the pickles from passing.
    """

    globals: set[str] = field(default_factory=set)
    unsafe: dict[str, str] = field(default_factory=dict)
    unjudged: set[str] = field(default_factory=set)
    doubts: set[str] = field(default_factory=set)
    has_calls: bool = False

    def broke_off(self, fault: DltError) -> None:
        """Note why a pickle was not followed further. Raise a fault that is not the file's."""
        if isinstance(fault, IoError):
            raise fault
        self.doubts.add(f"it cannot be followed to its end ({fault.detail})")


def follow(
    storage: Storage, ledger: Ledger, trace: Trace, depth: int = 0, *, only_first: bool = False
) -> int:
    """Trace the pickles that fill `storage`. Return the offset reached, or 0 after a fault."""
    tracer = Tracer(storage, ledger, trace, depth)
    try:
        _DEPTH.check(depth)
        legacy.read_stream(tracer)
        while tracer.left and not only_first:
            legacy.read_stream(tracer)
    except DltError as fault:
        trace.broke_off(fault)
        return 0
    finally:
        if tracer.has_skipped_arrays:  # `pickle.load` would take joblib's raw arrays for opcodes
            with contextlib.suppress(DltError):
                Tracer(storage, ledger, trace, depth, skips_arrays=False).load()
    return tracer.position


class Tracer(JoblibUnpickler):
    """A parser that judges each global and call as it comes."""

    def __init__(
        self,
        storage: Storage,
        ledger: Ledger,
        trace: Trace,
        depth: int = 0,
        skips_arrays: bool = True,
    ) -> None:
        super().__init__(storage, ledger)
        self._trace, self._depth, self._skips_arrays = trace, depth, skips_arrays
        self.has_skipped_arrays = False
        # The globals that are judged by their arguments, and each use of one not yet called.
        self._watched: set[str] = set()
        self._uncalled: set[Global] = set()
        self._seen: set[tuple[str, str]] = set()

    def load(self, resolve: Resolver | None = None) -> Any:
        self._stack, self._outer, self._memo, self._scattered = [], [], [], {}
        self._resolve = resolve or (lambda identifier: Call("a persistent id"))
        try:
            while (code := self._byte()) != _STOP:
                self.ledger.steps += 1
                self.ledger.limit.check(self.ledger.steps)
                (Tracer._set_state if code == _BUILD else _OPCODES[code])(self)
            root = self._stack.pop()
        except DltError:
            raise
        except (LookupError, ValueError, TypeError):
            raise DamagedError(f"damaged pickle near byte {self.position:,}") from None
        while self._uncalled:  # handed to something else, which can call it with anything
            self._judge_blindly(self._uncalled.pop().name)
        return root

    def _global(self, module: Any, name: Any) -> Global:
        found = super()._global(module, name)
        if (module, name) not in self._seen:
            self._seen.add((module, name))
            self._trace.globals.add(found.name)
            if found.name == known.GETATTR or known.is_loader(found.name):
                self._watched.add(found.name)
            else:
                self._judge(found.name[: -len(name) - 1], name, known.builds_data(found.name))
        return found

    def _judge(self, owner: str, name: str, is_known: bool) -> None:
        if harm := known.harm_of(owner, name):
            self._trace.unsafe[f"{owner}.{name}"] = harm
        elif not is_known:
            self._trace.unjudged.add(f"{owner}.{name}")

    def _judge_blindly(self, name: str) -> None:
        """Judge a watched global whose arguments are not known."""
        if name == known.GETATTR:
            self._trace.unjudged.add(name)
        else:
            self._trace.unsafe[name] = "loads a pickle that cannot be seen"

    def _push(self, node: Any) -> None:
        if type(node) is Global and node.name in self._watched:
            self._uncalled.add(node := Global(node.name))
        self._stack.append(node)

    def _call(self, function: Any, args: Any, keywords: Any = None) -> None:
        super()._call(function, args, keywords)
        if type(function) is not Global:
            self._trace.doubts.add("it calls the result of another call")
            return
        # Prose can spell a call by chance, but hardly of a name that could be imported.
        self._trace.has_calls |= function.name.replace(".", "_").isidentifier()
        if function.name in self._watched:
            self._uncalled.discard(function)
            if function.name == known.GETATTR:
                self._get_attribute(args)
            else:
                self._load_nested(function.name, args)

    def _get_attribute(self, args: tuple[Any, ...]) -> None:
        """Judge `getattr` as the global that it gives, and leave that on the stack."""
        match args:
            case (Global(owner) | Call(owner) as node, str(name)) if len(owner + name) < 1024:
                is_plain = type(node) is Global and known.is_plain_attribute(owner, name)
                self._judge(owner, name, is_plain)
                self._stack[-1] = Global(f"{owner}.{name}")
            case _:
                self._judge_blindly(known.GETATTR)

    def _load_nested(self, loader: str, args: tuple[Any, ...]) -> None:
        payload = args[0] if args else None
        if loader != known.LOAD_STORAGE:  # checkpoints have no need of the others
            self._trace.unjudged.add(loader)
            match payload:
                case Call("_io.BytesIO" | "io.BytesIO", (inner,), None):
                    payload = inner
        try:
            storage = Buffers(self.source.name).storage_of(payload)
        except DamagedError:
            self._judge_blindly(loader)
        else:
            follow(storage, self.ledger, self._trace, self._depth + 1)

    def _set_state(self) -> None:
        state, target = self._stack.pop(), self._stack[-1]
        if type(target) is Global:
            self._trace.doubts.add(f"it alters {target.name}")
        elif type(target) is Call:
            target.state = state
            if target.name in known.JOBLIB_ARRAYS and self._skips_arrays:
                self.has_skipped_arrays = True
                self.after_build(target)

    def after_build(self, node: Call) -> None:
        """Step over one of joblib's arrays, or trace it if it is a pickle of objects."""
        if not holds_objects(nodes.fields(node.state).get("dtype")):
            super().after_build(node)
            return
        _DEPTH.check(self._depth + 1)
        inner = Tracer(self.storage, self.ledger, self._trace, self._depth + 1, skips_arrays=False)
        inner.position = self.position
        inner.load()
        self.position = inner.position
