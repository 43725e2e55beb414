"""Makes the files in this folder again: `python sample_data/make.py`. All values are made up."""

import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import dltensor

BFLOAT16, LAYERS = ml_dtypes.bfloat16, 4


def make(folder: Path) -> None:
    # The legacy generator's stream is frozen, so the files come out the same with any numpy.
    random = np.random.RandomState(0)

    def weights(*shape: int) -> np.ndarray:
        return (random.standard_normal(shape) * 0.1).astype(np.float32)

    def save(name: str, tensors: dict, **options) -> None:
        (folder / name).parent.mkdir(exist_ok=True)
        dltensor.save(folder / name, tensors, force=True, **options)

    # Sines and cosines of falling frequency, as a transformer marks positions.
    angles = np.outer(np.arange(96), 0.6 ** np.arange(8))
    embedding = (np.hstack([np.sin(angles), np.cos(angles)]) * 0.2).round(4).astype(np.float32)
    model = {"embed.weight": embedding, "position_ids": np.arange(32).reshape(1, 32)}
    for layer in range(LAYERS):
        attention = weights(48, 16) / 2 + np.tile(np.eye(16, dtype=np.float32), (3, 1)) / 4
        mlp = weights(64, 16) * np.float32(1 + layer / 4)
        if layer == 2:
            mlp[37, 5] = 9  # an outlier, as trained models have
        model[f"layers.{layer}.attention.weight"] = attention.astype(BFLOAT16)
        model[f"layers.{layer}.mlp.weight"] = mlp.astype(BFLOAT16)
        model[f"layers.{layer}.norm.weight"] = 1 + weights(16)
    save("tiny_model.safetensors", model, metadata={"step": "1200"})

    quantized = dict(model)
    for name in (name for name, values in model.items() if values.dtype == BFLOAT16):
        values = model[name].astype(np.float32)
        scale = quantized[f"{name}_scale"] = np.abs(values).max(1, keepdims=True) / np.float32(448)
        quantized[name] = (values / scale).astype(ml_dtypes.float8_e4m3fn)
    save("tiny_model_fp8.safetensors", quantized)

    adapter = {}
    for layer in range(LAYERS):
        adapter[f"base_model.model.layers.{layer}.attention.lora_A.weight"] = weights(2, 16)
        adapter[f"base_model.model.layers.{layer}.attention.lora_B.weight"] = weights(48, 2)
    save("adapter/adapter_model.safetensors", adapter)
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["attention"]}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(settings, indent=2) + "\n")

    network = {
        "arg:conv_weight": weights(8, 3, 3, 3),
        "arg:conv_bias": weights(8),
        "arg:fc_weight": weights(10, 72),
        "aux:bn_moving_mean": weights(8),
        "aux:bn_moving_var": 1 + weights(8),
    }
    save("convnet-0003.params", network)

    labels = np.arange(60) // 20  # three communities, each linked mostly within itself
    is_linked = random.random_sample((60, 60)) < np.where(labels == labels[:, None], 0.12, 0.004)
    graph = {"adjacency": np.where(is_linked, weights(60, 60), 0), "labels": labels}
    save("graph.npz", graph)
    dltensor.convert(folder / "graph.npz", folder / "graph.npz", stype="csr", force=True)

    temperature = climate(8, 16).astype(np.float32) + weights(12, 8, 16)
    temperature[3, 2, 5] = np.nan  # a sensor that dropped out
    survey = {"grid/temperature": temperature, "grid/month": np.arange(1, 13, dtype=np.int16)}
    save("survey.h5", survey, metadata={"units": "degC"}, compress="gzip")
    make_ocean(folder / "ocean.nc")


def climate(rows: int, columns: int) -> np.ndarray:
    """Monthly temperatures: warm at the equator, with seasons and a wave from west to east."""
    month, north, east = np.meshgrid(
        np.arange(12), np.linspace(1, -1, rows), np.linspace(0, 2, columns), indexing="ij"
    )
    season, wave = -np.cos(month * np.pi / 6) * north, np.sin(2 * np.pi * east + month / 2) / 8
    return (28 * np.cos(1.4 * (north + wave)) + 4 * season).round(2)


def make_ocean(path: Path) -> None:
    """NetCDF as archives keep it: integers with a scale, and a marker where there is land."""
    from scipy.io import netcdf_file

    packed = (climate(18, 36) * 100).round().astype(np.int16)
    north, east = np.ogrid[:18, :36]
    packed[:, ((north - 6) / 2.5) ** 2 + ((east - 10 - north / 2) / 3.5) ** 2 < 1] = -32768
    axes = {
        "month": (np.arange(1, 13), None),
        "lat": (np.linspace(68, -68, 18), "degrees_north"),
        "lon": (np.arange(36) * 10, "degrees_east"),
    }
    with netcdf_file(path, "w") as file:
        for name, (values, units) in axes.items():
            file.createDimension(name, len(values))
            (variable := file.createVariable(name, "f" if units else "h", (name,)))[:] = values
            if units:
                variable.units = units
        (sst := file.createVariable("sst", "h", tuple(axes)))[:] = packed
        sst.units, sst.long_name = "degC", "sea surface temperature"
        sst.scale_factor, sst._FillValue = np.float32(0.01), np.int16(-32768)


if __name__ == "__main__":
    make(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
