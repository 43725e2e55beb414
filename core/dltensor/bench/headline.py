"""The five lines that open `dlt bench`. Each is worked out from the results below it."""

from __future__ import annotations

from dltensor.bench.cast import PEER
from dltensor.bench.labels import device_label
from dltensor.bench.records import Report, Result, find
from dltensor.model.units import figure, pluralize, rate_text, size_text


def _rate(result: Result) -> str:
    return rate_text(result.bytes_per_second or 0)


def headline(report: Report) -> dict[str, str]:
    """Return each line by its heading, less those whose figures were not measured."""
    results, lines = report.results, {}
    copy = find(results, "contiguous", source="cpu", target="cpu")
    read, write = (find(results, case, kind="copy") for case in ("read", "write"))
    if copy and read and write:
        rates = f"copy {_rate(copy)}, read {_rate(read)}, write {_rate(write)}"
        lines["memory"] = f"{rates}, on {pluralize(copy.threads, 'thread')}"
    steps = ("allocate", "free", "first_touch")
    new, pooled = (
        [found for step in steps if (found := find(results, step, device="cpu", strategy=way))]
        for way in ("unpooled", "page")
    )
    if len(new) == len(pooled) == len(steps):
        lines["first touch"] = f"{_rate(new[-1])} into new memory, on 1 thread"
        gain = sum(r.median_ns for r in new) / sum(r.median_ns for r in pooled)
        size = size_text(new[0].nbytes)
        lines["pool"] = f"{figure(gain)} times as fast to allocate, fill and free {size}"
    casts = []
    for target in ("bfloat16", "float16"):
        ours = [
            r for r in results if r.case == f"float32_to_{target}" and r.details["kernels"] != PEER
        ]
        if ours and (peer := find(results, ours[-1].case, kernels=PEER)):
            casts.append(
                f"{target} {_rate(ours[-1])} ({figure(peer.median_ns / ours[-1].median_ns)}x numpy)"
            )
    if casts:
        lines["float32 to"] = ", ".join(casts)
    links = [
        f"{device_label(report, name)} {_rate(up)} in, {_rate(down)} out"
        for name in (device["name"] for device in report.machine["devices"])
        if ":" in name
        and (up := _fastest(results, target=name))
        and (down := _fastest(results, source=name))
    ]
    if copy:
        lines["devices"] = "; ".join(links) or "no accelerator was measured"
    return lines


def _fastest(results: list[Result], **end: str) -> Result | None:
    """Return the better of the copies between a device and ordinary or pinned memory."""
    other = "source" if "target" in end else "target"
    found = (find(results, "contiguous", **end, **{other: host}) for host in ("cpu", "cpu_pinned"))
    return min(filter(None, found), key=lambda result: result.median_ns, default=None)
