"""Makes the files in this folder again: `python sample_data/make.py`."""

import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import dltensor


def make(folder: Path) -> None:
    # The legacy generator's stream is frozen, so the files come out the same with any numpy.
    random = np.random.RandomState(0)

    def weights(*shape: int, dtype: type = np.float32) -> np.ndarray:
        return (random.standard_normal(shape) * 0.1).astype(np.float32).astype(dtype)

    model = {"embed.weight": weights(96, 16), "position_ids": np.arange(32).reshape(1, 32)}
    for layer in range(4):
        model[f"layers.{layer}.attention.weight"] = weights(48, 16, dtype=ml_dtypes.bfloat16)
        model[f"layers.{layer}.mlp.weight"] = weights(64, 16, dtype=ml_dtypes.bfloat16)
        model[f"layers.{layer}.norm.weight"] = 1 + weights(16)
    dltensor.save(folder / "tiny_model.safetensors", model, metadata={"step": "1200"}, force=True)

    network = {
        "arg:conv_weight": weights(8, 3, 3, 3),
        "arg:conv_bias": weights(8),
        "arg:fc_weight": weights(10, 72),
        "aux:bn_moving_mean": weights(8),
        "aux:bn_moving_var": 1 + weights(8),
    }
    dltensor.save(folder / "convnet-0003.params", network, force=True)

    links = np.where(random.random_sample((60, 60)) < 0.03, weights(60, 60), 0)
    graph = folder / "graph.npz"
    dltensor.save(graph, {"adjacency": links, "labels": np.arange(60) % 3}, force=True)
    dltensor.convert(graph, graph, stype="csr", force=True)

    temperature = 15 + 50 * weights(12, 8, 16)
    temperature[3, 2, 5] = np.nan  # a sensor that dropped out
    survey = {"grid/temperature": temperature, "grid/month": np.arange(1, 13, dtype=np.int16)}
    dltensor.save(
        folder / "survey.h5", survey, metadata={"units": "degC"}, compress="gzip", force=True
    )


if __name__ == "__main__":
    make(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
