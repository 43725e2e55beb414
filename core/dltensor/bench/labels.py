"""Sorts results into titled groups of named series, for tables and plots alike."""

from __future__ import annotations

from dltensor.bench.cast import PEER
from dltensor.bench.records import Report, Result
from dltensor.memory.strided import THREADED_FROM
from dltensor.model.units import pluralize

# Results by the name of their series.
Series = dict[str, list[Result]]

# The group's title and the series' name, for the cases that have only one form of each.
_LABELS = {
    "read": ("Loading", "read, {cache}"),
    "mmap": ("Loading", "mmap and touch, {cache}"),
    "load": ("Loading", "load to {device}, {cache}"),
    "first_touch": ("Loading", "ceiling: first touch"),
    "copy": ("Loading", "ceiling: copy to {target}"),
    "transposed": ("Copies on cpu", "transposed, {threads}"),
    "dlpack": ("Copies on cpu", "DLPack hand-over"),
    "sparse": ("Sparse tensors on cpu", "copy {stype}"),
    "convert": ("Sparse tensors on cpu", "{source_stype} to {stype}"),
}


def device_label(report: Report, name: str) -> str:
    """Return `name`, marked "(CPU)" if it is an accelerator that the CPU emulates."""
    devices = {device["name"]: device for device in report.machine["devices"]}
    is_emulated = ":" in name and devices.get(name, {}).get("is_cpu")
    return f"{name} (CPU)" if is_emulated else name


def grouped(report: Report) -> dict[str, Series]:
    groups: dict[str, Series] = {}
    serial = {r.key[:3] + r.key[4:] for r in report.results if r.threads == 1}
    for result in report.results:
        is_serial = result.kind == "copy" and result.nbytes < THREADED_FROM
        if is_serial and result.threads > 1 and result.key[:3] + result.key[4:] in serial:
            continue  # one thread makes a small copy, however many are allowed
        title, series = _labels(report, result)
        groups.setdefault(title, {}).setdefault(series, []).append(result)
    return groups


def _labels(report: Report, result: Result) -> tuple[str, str]:
    words = {key: device_label(report, value) for key, value in result.details.items()}
    words["threads"] = pluralize(result.threads, "thread")
    if result.kind == "alloc":
        return f"Allocation on {words['device']}", words["strategy"]
    if result.kind == "cast":
        way = "numpy's astype" if words["kernels"] == PEER else f"dlt, {words['kernels']}"
        return f"Cast of {words['source']} to {words['target']}", way
    if result.kind == "convert":
        codec = "" if words["codec"] == "none" else f" {words['codec']}"
        return "Writing" if result.case == "write" else "Reading back", words["format"] + codec
    if result.kind == "copy" and result.case in ("read", "write"):
        return "Copies on cpu", f"{result.case} only, {words['threads']}"
    if result.case in _LABELS:
        title, series = _LABELS[result.case]
        return title, series.format(**words)
    if words["source"] == words["target"] == "cpu":
        return "Copies on cpu", f"contiguous, {words['threads']}"
    return f"Copies from {words['source']}", f"to {words['target']}, {words['threads']}"
