"""Feature normalization on the trainer's device. `models.normalizer` does the same without PyTorch."""

from collections.abc import Mapping

import numpy as np
import torch

from pipeline.models.normalizer import Normalizer
from pipeline.training.distributed import DistributedContext


class DeviceNormalizer:
    def __init__(self, normalizer: Normalizer, context: DistributedContext) -> None:
        self._normalizer = normalizer
        self._context = context
        self._affine = {
            name: (context.to_device(scaling.mean), context.to_device(scaling.scale))
            for name, scaling in normalizer.scalings.items()
        }

    def _normalize_modality(self, name: str, values: np.ndarray, out: torch.Tensor) -> None:
        scaling = self._normalizer.scalings[name]
        mean, scale = self._affine[name]
        raw = self._context.to_device(values).float()
        powered = raw if scaling.power == 1 else raw.abs().pow_(scaling.power).copysign_(raw)
        x = torch.sub(powered, mean).mul_(scale)
        is_present = (raw.amax(dim=1) != 0) | (raw.amin(dim=1) != 0)
        row_scale = is_present * scaling.norm / torch.linalg.vector_norm(x, dim=1).clamp_(min=1e-20)
        torch.mul(x, row_scale[:, None], out=out)

    def __call__(self, features: Mapping[str, np.ndarray]) -> torch.Tensor:
        """Return the concatenated (rows, feature_dim) features, with one upload per modality."""
        feature_dims = self._normalizer.feature_dims
        row_count = len(features[next(iter(feature_dims))])
        x = torch.empty(row_count, sum(feature_dims.values()), device=self._context.device)
        for name, columns in self._normalizer.columns.items():
            self._normalize_modality(name, features[name], x[:, columns])
        return x
