"""Where a tensor's memory is."""

from __future__ import annotations

from dataclasses import dataclass

from dltensor.model.errors import UsageError

HOST_KINDS = ("cpu", "cpu_pinned", "cpu_shared")
NUMBERED_KINDS = ("opencl", "cuda")


@dataclass(frozen=True, slots=True, eq=False)
class Device:
    """A device such as `cpu` or `cuda:1`. It equals its name: `tensor.ctx == "cuda:1"`."""

    kind: str
    index: int = 0

    @staticmethod
    def parse(spec: Device | str) -> Device:
        if isinstance(spec, Device):
            return spec
        kind, colon, number = str(spec).strip().lower().partition(":")
        kind = "cuda" if kind == "gpu" else kind
        if kind in HOST_KINDS and (not colon or number == "0"):
            return Device(kind)
        if kind in NUMBERED_KINDS and (not colon or (number.isdecimal() and len(number) < 6)):
            return Device(kind, int(number or 0))
        known = ", ".join([*HOST_KINDS, *(f"{kind}:N" for kind in NUMBERED_KINDS)])
        raise UsageError(f'unknown device "{spec}"; the devices are {known}')

    @property
    def is_host(self) -> bool:
        """Whether the CPU can address this memory directly."""
        return self.kind in HOST_KINDS

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device | str) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return self.kind if self.is_host else f"{self.kind}:{self.index}"

    def __repr__(self) -> str:
        return f"Device({self})"


CPU = Device("cpu")
