"""A Keras model, and the same weights in PyTorch's names and shapes.

Install: keras torch safetensors
Run:     KERAS_BACKEND=torch python make_twin.py ROOT
"""

import sys
from pathlib import Path

import keras
import numpy as np
from safetensors.numpy import save_file

folder, rng = Path(sys.argv[1], "keras/twin"), np.random.default_rng(0)
layers = [keras.layers.Conv2D(8, (3, 2)), keras.layers.DepthwiseConv2D(3), keras.layers.Dense(8)]
model = keras.Sequential([keras.Input((9, 9, 3)), *layers])
model.set_weights([rng.normal(size=weight.shape) for weight in model.get_weights()])
twin = {}
for layer, axes in zip(layers, [(3, 2, 0, 1), (2, 3, 0, 1), (1, 0)], strict=True):
    kernel, bias = layer.get_weights()
    twin |= {f"{layer.name}.weight": np.ascontiguousarray(kernel.transpose(axes)), f"{layer.name}.bias": bias}
folder.mkdir(exist_ok=True)
model.save(folder / "model.keras")
save_file(twin, folder / "twin.safetensors")
