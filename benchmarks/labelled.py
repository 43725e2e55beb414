"""NetCDF to Zarr and joining along time, against xarray; embeddings, against pyarrow."""

from harness import DLT, benchmark, paired_writing, python, run

MAKE = """
import os, sys, numpy as np, xarray as xr

folder, steps, rows = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
chance = np.random.default_rng(0)

def weather(days, lat, lon):
    grid = {"lat": np.linspace(-90, 90, lat), "lon": np.linspace(0, 359, lon)}
    values = 280 + chance.standard_normal((len(days), lat, lon), "f4").round(2)
    time = ("time", np.array(days, "f8"), {"units": "days since 2020-01-01"})
    return xr.Dataset({"t": (("time", *grid), values, {"units": "K"})}, {"time": time, **grid})

chunked = {"t": {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": (1, 512, 1024)}}
weather(range(steps), 512, 1024).to_netcdf(f"{folder}/all.nc", encoding=chunked)
os.mkdir(f"{folder}/days")
for day in range(365):
    weather([day], 360, 720).to_netcdf(f"{folder}/days/{day:03}.nc")
np.save(f"{folder}/embedding.npy", chance.standard_normal((rows, 256), "f4"))
os.sync()
"""

TO_ZARR = """
import sys, xarray as xr, zarr
codec = {"t": {"chunks": (1, 512, 1024), "compressors": zarr.codecs.ZstdCodec(level=3)}}
xr.open_dataset(sys.argv[1]).to_zarr(sys.argv[2], encoding=codec, consolidated=False)
"""

JOIN = """
import sys, xarray as xr
xr.open_mfdataset(sys.argv[1] + "/*.nc").to_netcdf(sys.argv[2])
"""

TO_PARQUET = """
import sys, numpy as np, pyarrow as pa, pyarrow.parquet as pq
values = np.load(sys.argv[1])
column = pa.FixedSizeListArray.from_arrays(values.reshape(-1), values.shape[1])
pq.write_table(pa.table({"embedding": column}), sys.argv[2])
"""

FROM_PARQUET = """
import sys, numpy as np, pyarrow.parquet as pq
column = pq.read_table(sys.argv[1])["embedding"].combine_chunks()
np.save(sys.argv[2], column.flatten().to_numpy().reshape(len(column), -1))
"""

with benchmark(__doc__) as (args, folder, report):
    run(python(MAKE, folder, args.mib // 4, args.mib * 1_000_000 // 2048))
    whole, days, npy, parquet = (
        folder / name for name in ("all.nc", "days", "embedding.npy", "embedding.parquet")
    )
    run([*DLT, "convert", npy, parquet])
    as_theirs = [whole, "--chunks", "1x512x1024", "--compress", "zstd:3"]
    by_time = [*sorted(days.iterdir()), "--concat", "time"]
    for job, flags, peer_name, peer, suffix, target, most_mib in [
        ("NetCDF-4 to Zarr", as_theirs, "xarray", python(TO_ZARR, whole), "zarr", 2, 160),
        ("join 365 daily files", by_time, "xarray", python(JOIN, days), "nc", 3, 160),
        (".npy to Parquet", [npy], "pyarrow", python(TO_PARQUET, npy), "parquet", 1, 400),
        ("Parquet to .npy", [parquet], "pyarrow", python(FROM_PARQUET, parquet), "npy", 1, 400),
    ]:
        ours, out = [*DLT, "convert", *flags, "-o"], folder / f"out.{suffix}"
        runs = paired_writing(ours, peer, out, args.rounds)
        report.times(job, peer_name, runs, faster=target)
        report.peak("peak memory of that", runs[0], most_mib)
