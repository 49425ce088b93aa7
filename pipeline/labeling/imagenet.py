"""WELL-MM's image labels: the ImageNet classes that VGG-16 predicts for a video, as text to match."""

import functools
import json

import numpy as np
import polars as pl
from scipy.special import softmax

from pipeline.encoders.hub import download_snapshot
from pipeline.encoders.settings import EncoderSettings
from pipeline.encoders.vgg import read_state_dict

_CLASS_NAMES_REPOSITORY = "microsoft/resnet-50"  # its configuration lists the class names
_MIN_PROBABILITY = 0.2


@functools.cache
def _load_head(weights: str | None, revision: str | None) -> tuple[np.ndarray, np.ndarray, list[str]]:
    tensors, _ = read_state_dict(EncoderSettings(encoder="vgg16", weights=weights, revision=revision))
    config = download_snapshot(_CLASS_NAMES_REPOSITORY, None, "config").directory / "config.json"
    names = json.loads(config.read_text())["id2label"]
    class_names = [names[str(index)] for index in range(len(names))]
    return tensors["head.weight"].numpy(), tensors["head.bias"].numpy(), class_names


def predict_image_labels(features: np.ndarray, weights: str | None, revision: str | None) -> pl.Series:
    """Return each video's class names. The last layer is linear, so mean `features` give the frames' mean logits."""
    weight, bias, names = _load_head(weights, revision)
    is_predicted = softmax(features @ weight.T + bias, axis=1) > _MIN_PROBABILITY
    texts = [" | ".join(names[index] for index in np.flatnonzero(row)) or None for row in is_predicted]
    return pl.Series(texts, dtype=pl.String)
