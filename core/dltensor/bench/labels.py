"""Sorts results into titled groups of named series, for tables and plots alike."""

from __future__ import annotations

from dltensor.bench.cast import PEER
from dltensor.bench.records import Report, Result
from dltensor.model.units import pluralize

Groups = dict[str, dict[str, list[Result]]]

_LOAD_CASES = {
    "read": "read, {cache}",
    "mmap": "mmap and touch, {cache}",
    "load": "load to {device}, {cache}",
    "first_touch": "ceiling: first touch",
    "copy": "ceiling: copy to {target}",
}
_COPY_CASES = {
    "transposed": "transposed, {threads}",
    "dlpack": "DLPack hand-over",
    "sparse": "copy {stype}",
    "convert": "{source_stype} to {stype}",
}


def device_label(report: Report, name: str) -> str:
    """An accelerator's name, marked if it is no such thing."""
    devices = {device["name"]: device for device in report.machine["devices"]}
    is_fake = ":" in name and devices.get(name, {}).get("is_cpu")
    return f"{name} (CPU)" if is_fake else name


def grouped(report: Report) -> Groups:
    groups: Groups = {}
    for result in report.results:
        title, series = _place(report, result)
        groups.setdefault(title, {}).setdefault(series, []).append(result)
    return groups


def _place(report: Report, result: Result) -> tuple[str, str]:
    words = {key: device_label(report, value) for key, value in result.details.items()}
    words["threads"] = pluralize(result.threads, "thread")
    if result.kind == "alloc":
        return f"Allocation on {words['device']}", words["strategy"]
    if result.kind == "load":
        return "Loading", _LOAD_CASES[result.case].format(**words)
    if result.kind == "cast":
        way = "numpy's astype" if words["kernels"] == PEER else f"dlt, {words['kernels']}"
        return f"Cast of {words['source']} to {words['target']}", way
    if result.case in ("sparse", "convert"):
        return "Sparse tensors on cpu", _COPY_CASES[result.case].format(**words)
    if result.case != "contiguous":
        return "Copies on cpu", _COPY_CASES[result.case].format(**words)
    if words["source"] == words["target"] == "cpu":
        return "Copies on cpu", f"contiguous, {words['threads']}"
    return f"Copies from {words['source']}", f"to {words['target']}, {words['threads']}"
