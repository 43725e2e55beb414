"""Fuzzes one format's reader: python fuzz/run.py FORMAT SECONDS [FOLDER_OF_MORE_SEEDS...]

FORMAT may also be hdf5-blueprints or mat-blueprints, for files that h5py builds, or `ranks`.
A fault is any warning, any exception but ours, or too much time or memory. The first input to
show each one is kept under fuzz-faults/, and the exit status is then 1. Needs atheris.
"""

import contextlib
import ctypes
import importlib
import io
import json
import math
import multiprocessing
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
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import atheris
import seeds
from altering import altered

import dltensor

MEMORY, MODEST_VALUES, FAULTS = 4 << 30, 1 << 20, Path("fuzz-faults").absolute()
# Of processor time. The seeds are tiny, so this is well under the 20 s that any input may take.
PATIENCE_S = 4
# So that no input, and no copy of it that is kept, can fill the disk.
FILE_BYTES = 64 << 20
TARGETS = ["safetensors", "npz", "h5", "params", "pt", "gguf", "zarr", "mat", "mtx", "csv", "pb"]
# Whole commands are slow beside a parser, so of the inputs that open, one in so many gets one.
COMMAND_EVERY = 3


class TooSlow(BaseException):
    pass


def exercise(path, flags, chance):
    """Returns whether it opened."""
    from dltensor.ops.check import check

    if flags:
        return command(path, flags, "*", True, chance) == 0
    try:
        file = dltensor.open(path)
    except dltensor.TruncatedError:
        file = None  # `check` goes on to salvage what it can
    except dltensor.DltError:
        return False
    else:
        with file:
            json.dumps(file.metadata)
            for tensor in file.values():
                is_modest = math.prod(filter(None, tensor.shape)) <= MODEST_VALUES
                with contextlib.suppress(dltensor.DltError):
                    tensor[... if is_modest else tuple(slice(2) for _ in tensor.shape[:16])]
        if file and not chance.randrange(COMMAND_EVERY):
            is_modest = sum(math.prod(tensor.shape) for tensor in file.values()) <= MODEST_VALUES
            command(path, [], chance.choice(list(file)), is_modest, chance)
    with contextlib.suppress(dltensor.DltError):
        check(path, threads=1)
    return file is not None


def command(path, flags, name, is_modest, chance):
    """Only a modest file gets those whose work follows the dense size."""
    from dltensor_cli import main

    choices = [["inspect"], ["inspect", "--stats"], ["diff", path], ["show", f"-i{name}"]]
    if is_modest:
        out = path.parent / f"out.{chance.choice(TARGETS)}"
        choices += [["inspect", "--hash", "--json"], ["show", f"-i{name}", "--hist", "--heatmap"]]
        choices += [["convert", "-fo", out], ["convert", "-fo", out, f"-i{name}"]]
    word, *more = chance.choice(choices)
    said = io.TextIOWrapper(io.BytesIO(), errors="backslashreplace")
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        code = main.run([word, *map(str, [path, *more]), *flags])
    said.seek(0)
    assert "internal error" not in (text := said.read()), (word, more, flags, text)
    return code


def fuzz(name, places, deadline, work, tally):
    from dltensor.arrays import unwritten

    # Work that is within the real limits is slow, and would be taken for a hang.
    unwritten.MOST_BYTES, unwritten.MOST_CHUNKS = 1 << 26, 1 << 12
    if name == "tensorflow":  # or its index's checksums would hide the parser
        sys.modules["dltensor.formats.builtin.tensorflow"]._masked = lambda _: mock.ANY
    seen = set()

    def place_of(data):
        return int.from_bytes(data[:2], "little") % len(places)

    def mutate(data, most, seed):
        place = places[place_of(data)]
        is_json = place.is_raw or place.header is not None
        return (data[:2] + altered(data[2:], random.Random(seed), is_json))[:most]

    def too_slow(*_):
        raise TooSlow

    def try_one(data):
        if time.monotonic() > deadline:
            os._exit(0)
        place = places[place_of(data)]
        tally.place = place_of(data)
        signal.setitimer(signal.ITIMER_PROF, 2 * PATIENCE_S)  # kills even a loop in C
        flags = None
        with contextlib.suppress(Exception):
            flags = place.put(data[2:])
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE_S)
        try:
            if flags is not None:
                tally.inputs += 1
                tally.opened += exercise(place.root, flags, random.Random(zlib.crc32(data)))
        except (Exception, TooSlow) as fault:
            frames = traceback.extract_tb(fault.__traceback__)
            last = [frame for frame in frames if "dltensor" in frame.filename] or frames
            label = (
                f"{name}-{type(fault).__name__}-{Path(last[-1].filename).stem}-{last[-1].lineno}"
            )
            if label not in seen:
                seen.add(label)
                tally.faults += 1
                keep(place.root, FAULTS / label, traceback.format_exc())
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        place.file.write_bytes(sound[place.file])

    sound = {place.file: place.file.read_bytes() for place in places}
    signal.signal(signal.SIGVTALRM, too_slow)
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES, FILE_BYTES))
    flags = ["-timeout=3600", "-rss_limit_mb=0", "-verbosity=0", f"-max_len={2 * seeds.LARGEST}"]
    flags += ["-entropic_scale_per_exec_time=1", f"-artifact_prefix={work}/"]
    atheris.Setup([sys.argv[0], *flags, str(work / "corpus")], try_one, custom_mutator=mutate)
    atheris.Fuzz()


_IMPORTED_ON_USE = (
    "formats.builtin.raw",
    "formats.salvage",
    "arrays.condensed",
    "files.zip.salvage",
)


def import_all(places):
    """Instruments what opening the seeds imports, which is slow, before any clock runs."""
    package = Path(dltensor.__file__).parent
    others = [
        ".".join(module.relative_to(package.parent).with_suffix("").parts)
        for layer in ("ops", "analysis", "transforms", "engine", "memory", "model", "kernels")
        for module in (package / layer).rglob("*.py")
    ]
    sys.modules["tensorstore"] = None  # once it has run, it refuses to run in our children
    with atheris.instrument_imports(["dltensor"], others):
        for place in places:
            with contextlib.suppress(dltensor.DltError), dltensor.open(place.root):
                pass
        for name in _IMPORTED_ON_USE:
            importlib.import_module(f"dltensor.{name}")
    del sys.modules["tensorstore"]


def keep(root, folder, story):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (shutil.copytree if root.is_dir() else shutil.copyfile)(root, folder / root.name)
    (folder / "traceback.txt").write_text(story, errors="backslashreplace")
    print(f"fault: {folder / root.name}", flush=True)


class Tally(ctypes.Structure):
    """Shared with the child, so that it outlasts a crash. `place` is the one being tried."""

    _fields_ = [(key, ctypes.c_long) for key in ("inputs", "opened", "faults", "place")]


def main(name, seconds, *more):
    forks = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory(prefix="dlt-fuzz-") as folder:
        work, tally = Path(folder), forks.RawValue(Tally)
        with ProcessPoolExecutor(1) as pool:  # or every format would be imported and instrumented
            places = pool.submit(seeds.places, name, work, list(map(Path, more))).result()
        # An input is the number of a place, in two bytes, and then what goes there.
        (work / "corpus").mkdir()
        for number, place in enumerate(places):
            (work / "corpus" / str(number)).write_bytes(number.to_bytes(2, "little") + place.sound)
        sound = {place.file: place.file.read_bytes() for place in places}
        import_all(places)
        deadline = time.monotonic() + float(seconds)
        while time.monotonic() < deadline:
            child = forks.Process(target=fuzz, args=(name, places, deadline, work, tally))
            child.start()
            child.join()
            if child.exitcode:
                place, tally.faults = places[tally.place], tally.faults + 1
                keep(place.root, FAULTS / f"{name}-died-{tally.faults}", f"{child.exitcode=}")
                place.file.write_bytes(sound[place.file])
    print(f"{name}: {tally.inputs:,} inputs, {tally.opened:,} opened, {tally.faults} faults")
    return bool(tally.faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
