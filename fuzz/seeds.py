"""Sound files to start from, and the places in them where altered bytes can go.

A checksum would stop nearly every altered zip at the door, so each member is a place of its own,
around which the zip is built anew. So is each file of a folder. An HDF5 file is built from its
blueprint, and raw bytes are read by altered flags.
"""

import contextlib
import json
import shutil
import zipfile
from pathlib import Path
from typing import NamedTuple

import blueprints
import numpy as np

import dltensor

SAMPLES = Path(__file__).parent.parent / "sample_data"
CHECKPOINTS = Path(__file__).parent.parent / "tests/formats/distributed/samples"
LARGEST = 1 << 15


class Place(NamedTuple):
    """`root` is what gets opened. `members` are those of `file`, if it is rebuilt as a zip.

    If it is rebuilt from a blueprint, `header` is what comes before the HDF5 data.
    """

    root: Path
    file: Path
    sound: bytes
    members: dict[str, bytes] | None = None
    member: str = ""
    header: bytes | None = None
    is_raw: bool = False

    def put(self, data: bytes) -> list[str]:
        """Returns the flags to read it by. Raises if no file can be made of the data."""
        if self.is_raw:
            flags = json.loads(data)
            self.file.write_bytes((bytes(range(256)) * 16)[: flags.pop("nbytes")])
            flags["raw"] = f"{flags.pop('dtype')}:{'x'.join(map(str, flags['raw']))}"
            return [f"--{flag}={value}" for flag, value in flags.items()]
        if self.header is not None:
            blueprints.build(self.file, data, self.header)
        elif self.members is None:
            self.file.write_bytes(data)
        else:
            with zipfile.ZipFile(self.file, "w") as archive:
                for name, content in (self.members | {self.member: data}).items():
                    archive.writestr(name, content)
        return []


def write_own(name: str, folder: Path) -> None:
    """Every combination of these that the format's writer takes."""
    from dltensor.formats.registry import FORMATS

    row, table = FORMATS[name], np.arange(64, dtype="f4").reshape(2, 32) % 5
    several = {"a/b": table, "a/c": np.array([1, -2], "i1"), "d": np.array(0.5), "e": table[:0]}
    dltensor.save(folder / "one.npz", {"m": table})
    dltensor.save(folder / "several.npz", several)
    if name == "netcdf":  # what we write is HDF5
        _write_netcdf3(folder, table)
    if name == "vecs":
        for suffix, dtype in (("fvecs", "f4"), ("bvecs", "u1"), ("fbin", "f4"), ("ibin", "i4")):
            dltensor.save(folder / f"seed.{suffix}", {"m": table.astype(dtype)})
    ways = [
        {},
        {"metadata": {"note": "text", "sizes": [1, 2]}},
        {"shard_size": 256},
        *({"dtype": dtype} for dtype in ("bfloat16", "q4_0")),
        *({"stype": stype, "include": ["m", "a/b"]} for stype in row.stypes[1:]),
        *({"compress": codec} for codec in row.codecs),
    ]
    for source in ("one", "several"):
        for number, way in enumerate(ways):
            home = folder / f"{source}{number}"
            home.mkdir()
            target = home / f"seed{(row.suffixes or ('.npz',))[0]}"
            with contextlib.suppress(dltensor.DltError):
                dltensor.convert(folder / f"{source}.npz", target, to_format=name, **way)
            if target.exists():
                target.rename(folder / f"{home.name}{target.suffix}")


def _write_netcdf3(folder: Path, table: np.ndarray) -> None:
    import netCDF4

    for variant in ("CLASSIC", "64BIT_OFFSET", "64BIT_DATA"):
        with netCDF4.Dataset(folder / f"{variant}.nc", "w", format=f"NETCDF3_{variant}") as file:
            file.createDimension("time", None), file.createDimension("x", 32)
            file.title = "text"
            packed = file.createVariable("packed", "i2", ("time", "x"), fill_value=-1)
            packed.scale_factor, packed[:] = 0.5, table
            file.createVariable("time", "f8", ("time",))[:] = [0, 1]
            file.createVariable("label", "S1", ("x",))[:] = np.full(32, b"a")


def places(name: str, work: Path, more: list[Path]) -> list[Place]:
    """Copies the seeds of one format into `work`. `more` are folders with further ones."""
    if name == "raw":
        return _raw_places(work / "values.raw")
    name, wants_blueprints = name.removesuffix("-blueprints"), name.endswith("-blueprints")
    (own := work / "own").mkdir()
    paths = sorted(CHECKPOINTS.glob("*/checkpoint"))
    if name == "ranks":  # the folders of the format `torch`
        name = "torch"
    else:
        write_own(name, own)
        paths += [path for folder in (own, SAMPLES) for path in sorted(folder.iterdir())]
    paths += [path for folder in more for path in sorted(folder.iterdir())]
    found: dict[tuple[str, bytes], Place] = {}
    for number, path in enumerate(path for path in paths if _format_of(path) == name):
        root = work / f"{number}-{path.name}"
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, root)
        for place in (_blueprint_in if wants_blueprints else _places_in)(root):
            if len(place.sound) <= LARGEST:
                found.setdefault((place.member, place.sound), place)
    return list(found.values())


def _raw_places(file: Path) -> list[Place]:
    from dltensor.model.dtype import NUMERIC

    file.touch()
    flags = [
        {"nbytes": 3 * dtype.bits + 2, "dtype": dtype.name, "raw": shape}
        | {"raw-offset": 2, "byte-order": order}
        for dtype in NUMERIC
        for shape, order in (([-1, 4], "little"), ([2, 3, 4], "big"))
    ]
    return [Place(file, file, json.dumps(each).encode(), is_raw=True) for each in flags]


def _format_of(path: Path) -> str | None:
    with contextlib.suppress(dltensor.DltError), dltensor.open(path) as file:
        return file.format
    return None


def _blueprint_in(file: Path) -> list[Place]:
    with contextlib.suppress(OSError, TypeError):  # not HDF5, or has what h5py cannot read
        blueprint, data = blueprints.blueprint_of(file), file.read_bytes()
        header = data[: blueprints.MATLAB_HEADER_BYTES * data.startswith(b"MATLAB")]
        file.chmod(0o600)
        return [Place(file, file, blueprint, header=header)]
    return []


def _places_in(root: Path) -> list[Place]:
    found = []
    for file in filter(Path.is_file, [root, *sorted(root.rglob("*"))]):
        file.chmod(0o600)
        found.append(Place(root, file, file.read_bytes()))
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            members = {name: archive.read(name) for name in archive.namelist()}
            # Bare values have no structure to break.
            parsed = [name for name in members if "/data/" not in name and "/." not in name]
            found += [Place(root, file, members[name], members, name) for name in parsed]
    return found
