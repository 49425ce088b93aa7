"""Seeded checkpoints in the published layouts, from which reference_encoders.json was computed."""

import math
import zlib

import numpy as np
import torch


def generate_weights(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)


def _generate_parameter(key, shape):
    uniform = generate_weights(key, shape)
    if len(shape) > 1:
        return uniform * math.sqrt(6 / math.prod(shape[1:]))
    if key.endswith(("bias", "running_mean")):
        return 0.1 * uniform
    return (1 + 0.5 * uniform) * (1 if key.endswith("running_var") else 0.15 if key.endswith("bn4.weight") else 0.8)


def save_checkpoint(path, shapes, wrapped=False):
    state = {key: torch.from_numpy(_generate_parameter(key, shape)).float() for key, shape in shapes.items()}
    torch.save({"state_dict": state} if wrapped else state, path)
    return str(path)
