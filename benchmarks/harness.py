"""Paired measurements: ours and a peer's, taken in turn in one run, and reported as a ratio."""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

DLT = [str(Path(sys.executable).with_name("dlt"))]
MIB = 1 << 20
# Users run with bytecode cached; without it, start-up is several times slower.
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    output: str


def python(code: str, *args: object) -> list[object]:
    return [sys.executable, "-c", code, *args]


def run(command: list[object]) -> Run:
    """Time a whole process. A child's peak starts at ours, so this process must stay small."""
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, status
    if status:
        sys.exit(f"failed: {command}\n{output}")
    return Run(seconds, usage.ru_maxrss / (MIB if sys.platform == "darwin" else 1024), output)


def writing(command: list[object], output: Path) -> Run:
    """Run with `output` as the last argument, and remove that output afterwards."""
    result = run([*command, output])
    (shutil.rmtree if output.is_dir() else Path.unlink)(output)
    return result


def timed(command: list[object]) -> Run:
    """For a process that times its own job, and prints the seconds."""
    done = run(command)
    return done._replace(seconds=float(done.output.split()[-1]))


def paired(
    ours: Callable[[], Run], peer: Callable[[], Run], rounds: int
) -> tuple[list[Run], list[Run]]:
    """One round to warm up, then `rounds` in which the two take turns at going first."""
    runs: tuple[list[Run], list[Run]] = [], []
    for number in range(rounds + 1):
        for side in (0, 1) if number % 2 else (1, 0):
            runs[side].append((ours, peer)[side]())
    return runs[0][1:], runs[1][1:]


def paired_writing(
    ours: list[object], peer: list[object], output: Path, rounds: int
) -> tuple[list[Run], list[Run]]:
    return paired(lambda: writing(ours, output), lambda: writing(peer, output), rounds)


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


class Report:
    """Prints a Markdown table a row at a time, and remembers whether every target held."""

    def __init__(self) -> None:
        self.missed = False
        print("| Job | dlt | Peer | Result | Target | Met |\n|---|---|---|---|---|---|")

    def row(
        self,
        job: str,
        ours: str,
        peer: str,
        result: str,
        target: str,
        met: bool,
        is_goal: bool = False,
    ) -> None:
        self.missed |= not (met or is_goal)
        verdict = "yes" if met else "no" if is_goal else "NO"
        print(f"| {job} | {ours} | {peer} | {result} | {'goal ' * is_goal}{target} | {verdict} |")

    def times(
        self,
        job: str,
        peer_name: str,
        runs: tuple[list[Run], list[Run]],
        *,
        faster: float = 0,
        at_least: float = 0,
        at_most: float = 0,
        is_goal: bool = False,
    ) -> None:
        """The median of the rounds' ratios, with their range. Give `faster` or `at_most`.

        A goal lies beyond the target, and missing it does not fail the run.
        """
        pairs = [(a.seconds, b.seconds) for a, b in zip(*runs, strict=True)]
        ratios = sorted(b / a if faster else a / b for a, b in pairs)
        ratio, words = statistics.median(ratios), "as fast" if faster else "the time"
        ours, peer = (_duration(statistics.median(side)) for side in zip(*pairs, strict=True))
        result = f"{ratio:.2f}× {words}"
        result += f" ({ratios[0]:.2f}–{ratios[-1]:.2f})" if len(ratios) > 1 else ""
        target = (
            f"≥ {faster}×" if faster else f"{at_least}–{at_most}×" if at_least else f"≤ {at_most}×"
        )
        met = ratio >= faster if faster else at_least <= ratio <= at_most
        self.row(job, ours, f"{peer_name} {peer}", result, target, met, is_goal)

    def peak(self, job: str, runs: list[Run], most_mib: float) -> None:
        peak = max(run.peak_mib for run in runs)
        self.row(job, f"{peak:.0f} MiB", "", "", f"≤ {most_mib:.0f} MiB", peak <= most_mib)


def write_model(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    """A float32 safetensors file of weight-like values, written without the code under test."""
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    run(python(_APPEND_WEIGHTS, path, end))


_APPEND_WEIGHTS = """
import os, sys, numpy as np
block = (np.random.default_rng(0).standard_normal(1 << 22, np.float32) * 0.02).tobytes()
with open(sys.argv[1], "ab") as file:
    for start in range(0, int(sys.argv[2]), len(block)):
        file.write(block[: int(sys.argv[2]) - start])
    os.fsync(file.fileno())
"""


def compiled(name: str, folder: Path) -> Path:
    """Build one of the C programs beside this file, for this processor."""
    source = Path(__file__).with_name(f"{name}.c")
    run(["cc", "-O3", "-march=native", "-pthread", source, "-o", folder / name])
    return folder / name


def layers(count: int, total_mib: int) -> dict[str, tuple[int, ...]]:
    rows = total_mib * MIB // count // 4 // 4096
    return {f"layers.{number}.weight": (rows, 4096) for number in range(count)}


@contextmanager
def benchmark(description: str) -> Iterator[tuple[argparse.Namespace, Path, Report]]:
    """Parse the common options, and exit with 1 at the end if a target was missed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--mib", type=int, default=2048, help="size of the test model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="where to put the test files")
    parser.add_argument("--only", default="", help="in `awkward`, a word of the jobs to run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        report = Report()
        yield args, Path(folder), report
    sys.exit(report.missed)
