"""Fuzzes one format's reader: python fuzz/run.py FORMAT SECONDS [FOLDER_OF_MORE_SEEDS...]

A fault is any warning, any exception but ours, or too much time or memory. The first input to
show each one is kept under fuzz-faults/, and the exit status is then 1. Needs atheris.
"""

import contextlib
import json
import math
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import atheris
import seeds
from altering import altered

import dltensor

MEMORY, MODEST_VALUES, FAULTS = 4 << 30, 1 << 20, Path("fuzz-faults").absolute()
# Of processor time. The seeds are tiny, so this is well under the 20 s that any input may take.
PATIENCE_S = 4


class TooSlow(BaseException):
    pass


def exercise(path):
    from dltensor.formats.options import ReadOptions
    from dltensor.ops.check import check

    try:
        file = dltensor.open(path)
    except dltensor.TruncatedError:
        pass  # `check` goes on to salvage what it can
    except dltensor.DltError:
        return
    else:
        with file:
            json.dumps(file.metadata)
            for tensor in file.values():
                is_modest = math.prod(filter(None, tensor.shape)) <= MODEST_VALUES
                with contextlib.suppress(dltensor.DltError):
                    tensor[... if is_modest else tuple(slice(2) for _ in tensor.shape[:16])]
    with contextlib.suppress(dltensor.DltError):
        check(str(path), ReadOptions(), threads=1)


def fuzz(name, places, seconds, work):
    from dltensor.arrays import unwritten

    # Work that is within the real limits is slow, and would be taken for a hang.
    unwritten.MOST_BYTES, unwritten.MOST_CHUNKS = 1 << 26, 1 << 12
    seen, runs = set(), 0
    # An input is the number of a place, in two bytes, and then what goes there.
    (corpus := work / "corpus").mkdir()
    for number, place in enumerate(places):
        (corpus / str(number)).write_bytes(number.to_bytes(2, "little") + place.sound)
    deadline = time.monotonic() + seconds

    def mutate(data, most, seed):
        return (data[:2] + altered(data[2:], random.Random(seed)))[:most]

    def too_slow(*_):
        raise TooSlow

    def try_one(data):
        nonlocal runs
        if time.monotonic() > deadline:
            print(f"{name}: {runs:,} inputs, {len(seen)} faults", flush=True)
            shutil.rmtree(work)
            os._exit(bool(seen))
        runs += 1
        place = places[int.from_bytes(data[:2], "little") % len(places)]
        before = place.file.read_bytes()
        place.put(data[2:])
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE_S)
        try:
            exercise(place.root)
        except (Exception, TooSlow) as fault:
            frames = traceback.extract_tb(fault.__traceback__)
            last = [frame for frame in frames if "dltensor" in frame.filename] or frames
            label = (
                f"{name}-{type(fault).__name__}-{Path(last[-1].filename).stem}-{last[-1].lineno}"
            )
            if label not in seen:
                seen.add(label)
                keep(place.root, FAULTS / label)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        place.file.write_bytes(before)

    signal.signal(signal.SIGVTALRM, too_slow)
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    flags = ["-timeout=20", "-rss_limit_mb=0", "-verbosity=0", f"-max_len={2 * seeds.LARGEST}"]
    flags += ["-entropic_scale_per_exec_time=1", f"-artifact_prefix={FAULTS}-"]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], try_one, custom_mutator=mutate)
    atheris.Fuzz()


def keep(root, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (shutil.copytree if root.is_dir() else shutil.copyfile)(root, folder / root.name)
    (folder / "traceback.txt").write_text(traceback.format_exc(), errors="backslashreplace")
    print(f"fault: {folder / root.name}", flush=True)


def main(name, seconds, *more):
    work, package = Path(tempfile.mkdtemp(prefix="dlt-fuzz-")), Path(dltensor.__file__).parent
    with ProcessPoolExecutor(1) as pool:  # or every format would be imported and instrumented
        places = pool.submit(seeds.places, name, work, list(map(Path, more))).result()
    others = [
        f"dltensor.{layer}.{module.stem}"
        for layer in ("ops", "memory", "model", "kernels")
        for module in (package / layer).glob("*.py")
    ]
    with atheris.instrument_imports(["dltensor"], others):  # to the end, as imports are lazy
        fuzz(name, places, float(seconds), work)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
