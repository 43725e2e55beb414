"""Sorts results into titled groups of named series, for tables and plots alike."""

from __future__ import annotations

from dltensor.bench.cast import PEER
from dltensor.bench.records import Report, Result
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
    for result in report.results:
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
    if result.case in _LABELS:
        title, series = _LABELS[result.case]
        return title, series.format(**words)
    if words["source"] == words["target"] == "cpu":
        return "Copies on cpu", f"contiguous, {words['threads']}"
    return f"Copies from {words['source']}", f"to {words['target']}, {words['threads']}"
