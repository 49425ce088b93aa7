"""Normalization of raw features into the input of a classifier."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.models.timeline import Features
from pipeline.storage.schema import dump_record, load_record, stored_field

_ARRAY_FIELDS = ("mean", "scale")  # the stored names of the arrays of a `Scaling`
_OUTLIER_FACTOR = 20  # times the 90th percentile of the distances from the median


def apply_signed_power(values: np.ndarray, power: float) -> np.ndarray:
    values = np.asarray(values, np.float32)
    return values if power == 1 else np.copysign(np.abs(values) ** np.float32(power), values)


def _remove_outliers(x: np.ndarray) -> np.ndarray:
    """Return `x` without the rows that would dominate its mean and standard deviation."""
    if len(x) < 3:
        return x
    batch_count = 1 + len(x) // 256
    median = np.median(x[::batch_count], axis=0)
    distances = np.concatenate([np.linalg.norm(batch - median, axis=1) for batch in np.array_split(x, batch_count)])
    if not distances.any():
        return x
    typical_distance = np.quantile(distances[distances != 0], 0.9, method="lower")
    # The second bound keeps ordinary rows when most rows are nearly equal, as those of silent videos are.
    is_outlier = distances > max(_OUTLIER_FACTOR * typical_distance, 3 * np.linalg.norm(median))
    return x[~is_outlier] if is_outlier.any() else x


@dataclass(frozen=True)
class Scaling:
    """The normalization of one modality: a signed power, centering, a scale per column, then a fixed norm per row."""

    power: float = stored_field("power")
    norm: float = stored_field("length")
    mean: np.ndarray = stored_field("mean")  # (feature_dim,)
    scale: np.ndarray = stored_field("scale")  # (feature_dim,)

    @classmethod
    def fit(cls, raw: np.ndarray, power: float = 1.0, standardize: bool = False) -> Scaling:
        x = _remove_outliers(apply_signed_power(raw[raw.any(axis=1)], power).astype(np.float64))
        if len(x) < 2:
            return cls(power, 1.0, np.zeros(raw.shape[1], np.float32), np.ones(raw.shape[1], np.float32))
        deviations = x.std(axis=0)
        mean_deviation = deviations.mean() or 1.0
        # The added term keeps a nearly constant column from dominating the rows in which it varies.
        divisors = deviations + 0.05 * mean_deviation if standardize else np.full_like(deviations, mean_deviation)
        return cls(power, 1.0, x.mean(axis=0).astype(np.float32), (1 / divisors).astype(np.float32))

    def center_features(self, raw: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Apply every step but the last."""
        x = np.subtract(apply_signed_power(raw, self.power), self.mean, out=out)
        x *= self.scale
        return x

    def __call__(self, raw: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Normalize `raw`. A row of zeros means that the modality is missing, and maps to zero, which is the mean."""
        x = self.center_features(raw, out)
        row_norms = np.sqrt(np.einsum("ij,ij->i", x, x))
        x *= (raw.any(axis=1) * np.float32(self.norm) / np.maximum(row_norms, 1e-20))[:, None]
        return x


@dataclass(frozen=True)
class Normalizer:
    scalings: dict[str, Scaling]  # by modality, in the order of concatenation

    @property
    def feature_dims(self) -> dict[str, int]:
        return {name: len(scaling.mean) for name, scaling in self.scalings.items()}

    @property
    def columns(self) -> dict[str, slice]:
        ends = np.cumsum(list(self.feature_dims.values())).tolist()
        return {name: slice(end - dim, end) for (name, dim), end in zip(self.feature_dims.items(), ends, strict=True)}

    def __call__(self, features: Features) -> np.ndarray:
        """Return the normalized modalities, concatenated into (rows, feature_dim) float32."""
        x = np.empty((len(features[next(iter(self.scalings))]), sum(self.feature_dims.values())), np.float32)
        for name, columns in self.columns.items():
            self.scalings[name](features[name], out=x[:, columns])
        return x

    def select_modalities(self, names: Iterable[str]) -> Normalizer:
        return Normalizer({name: self.scalings[name] for name in names})

    def refit_scalings(self, features: Features) -> Normalizer:
        """Return a normalizer with the same modalities and norms, fitted to the `features` of another domain."""
        scalings = {}
        for name, scaling in self.scalings.items():
            power = 0.5 if (features[name] >= 0).all() else 1.0  # the square root makes two domains' tails more alike
            scalings[name] = dataclasses.replace(Scaling.fit(features[name], power), norm=scaling.norm)
        return Normalizer(scalings)

    def to_dict(self) -> dict[str, dict[str, Any]]:
        return {name: dump_record(scaling) for name, scaling in self.scalings.items()}

    @classmethod
    def from_dict(cls, stored: Mapping[str, dict[str, Any]]) -> Normalizer:
        """Invert `to_dict`. The arrays may be given as lists."""
        scalings = {}
        for name, fields in stored.items():
            arrays = {field: np.asarray(fields[field], np.float32) for field in _ARRAY_FIELDS}
            scalings[name] = load_record(Scaling, fields | arrays)
        return cls(scalings)

    def to_bytes(self) -> bytes:
        """Return the JSON that a search index stores."""
        return json.dumps(self.to_dict(), default=np.ndarray.tolist).encode()

    @classmethod
    def from_bytes(cls, content: bytes) -> Normalizer:
        return cls.from_dict(json.loads(content))

    def to_tensors(self, prefix: str) -> tuple[dict[str, dict[str, float]], dict[str, np.ndarray]]:
        """Return the scalars for a model's description, and the named arrays for its weights file."""
        scalars = self.to_dict()
        tensors = {f"{prefix}.{name}.{field}": scalars[name].pop(field) for name in scalars for field in _ARRAY_FIELDS}
        return scalars, tensors

    @classmethod
    def from_tensors(cls, prefix: str, scalars: Mapping[str, dict], tensors: Mapping[str, np.ndarray]) -> Normalizer:
        arrays = {name: {field: tensors[f"{prefix}.{name}.{field}"] for field in _ARRAY_FIELDS} for name in scalars}
        return cls.from_dict({name: fields | arrays[name] for name, fields in scalars.items()})
