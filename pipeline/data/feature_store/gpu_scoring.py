"""Runs a linear classifier's matrix product, which dominates the cost of scoring, on this process's GPU."""

import dataclasses

import numpy as np
import torch

from pipeline.models.linear import LinearClassifier
from pipeline.models.model import Model
from pipeline.runtime.device import disable_tf32, get_device
from pipeline.training.distributed import DistributedContext


class _DeviceClassifier:
    def __init__(self, classifier: LinearClassifier, device: torch.device) -> None:
        self._classifier = classifier
        self._upload = DistributedContext(device=device).to_device
        self._weight = self._upload(classifier.weight)
        self._bias = self._upload(classifier.bias)

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        with disable_tf32():
            scores = torch.nn.functional.linear(self._upload(x), self._weight, self._bias)
        return self._classifier.convert_scores(scores.cpu().numpy())


def move_to_gpu(model: Model) -> Model:
    if model.linear_classifier is None:
        return model
    branch = dataclasses.replace(model.branches[0], classifier=_DeviceClassifier(model.linear_classifier, get_device()))
    return dataclasses.replace(model, branches=(branch,))
