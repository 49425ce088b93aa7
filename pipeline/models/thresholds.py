"""The decision thresholds that are stored beside a model, in `thresholds.json`."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.models.model import read_description
from pipeline.storage import files

THRESHOLDS_FILE = "thresholds.json"
DEFAULT_THRESHOLD = 0.5
_MAX_ABS_LOGIT = 500.0  # beyond any model's log-odds, and within those of an annotation

type Thresholds = Mapping[str, float | None]
type ThresholdRecords = dict[str, dict[str, Any]]

_log = logging.getLogger(__name__)


def read_threshold_records(model_directory: str) -> ThresholdRecords:
    """Return by concept name its `threshold` and how that was fitted. Those of other weights are never returned."""
    location = files.join(model_directory, THRESHOLDS_FILE)
    stored = files.read_json(location)
    if stored is None and not files.stat(location):
        return {}
    if not isinstance(stored, dict) or not stored.keys() >= {"weights", "concepts"}:
        raise InputError(f"{location} is damaged. Run the model's job again, or delete the file to use 0.5.")
    if stored["weights"] != read_description(model_directory)["weights"]:
        _log.warning("%s in %s is ignored: it was fitted for another model.", THRESHOLDS_FILE, model_directory)
        return {}
    return stored["concepts"]


def read_thresholds(model_directory: str) -> dict[str, float | None]:
    """Return the stored thresholds by concept name. A score at or above its concept's threshold is a positive.

    A concept that is not in the result uses DEFAULT_THRESHOLD. One whose value is None is never a positive.
    """
    return {name: record["threshold"] for name, record in read_threshold_records(model_directory).items()}


def compute_logits(probabilities: np.ndarray) -> np.ndarray:
    """Return finite log-odds."""
    with np.errstate(divide="ignore"):
        return (np.log(probabilities) - np.log1p(-probabilities)).clip(-_MAX_ABS_LOGIT, _MAX_ABS_LOGIT)


def compute_threshold_logits(thresholds: Thresholds, concepts: Sequence[str]) -> np.ndarray:
    """Return the (concepts,) thresholds as log-odds. Only an annotation reaches that of a concept with None."""
    values = [thresholds.get(name, DEFAULT_THRESHOLD) for name in concepts]
    return compute_logits(np.array([1.0 if value is None else value for value in values]))
