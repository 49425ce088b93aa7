"""The prediction for one video, from its features. An ONNX bundle includes this module."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pipeline.models import pooling
from pipeline.models.model import Model, compute_probabilities, select_top_concepts
from pipeline.models.thresholds import DEFAULT_THRESHOLD, compute_threshold_logits
from pipeline.models.timeline import Features, Samples, Timeline


@dataclass(frozen=True)
class ExtractedVideo:
    name: str  # its location, or its id in a feature file
    timeline: Timeline  # of this video only, with zeros for a missing modality
    error: str | None = None  # why it cannot be scored
    note: str | None = None  # describes damage that does not prevent scoring


def create_video(
    model: Model, name: str, means: Features, samples: Mapping[str, Samples], reason: str | None
) -> ExtractedVideo:
    """Return a video with the usable `means`. `reason` is its error if it has none of them, and otherwise its note."""
    means = {modality: mean for modality, mean in means.items() if mean.any() and np.isfinite(mean).all()}
    samples = {modality: samples[modality] for modality in means if modality in samples}
    zeros = {modality: np.zeros((1, feature_dim), np.float32) for modality, feature_dim in model.feature_dims.items()}
    timeline = Timeline.from_samples(zeros | means, samples)
    if not means:
        return ExtractedVideo(name, timeline, error=reason or "it has none of the model's modalities")
    return ExtractedVideo(name, timeline, note=reason)


def pool_samples(model: Model, name: str, samples: Mapping[str, Samples], reason: str | None) -> ExtractedVideo:
    """Return the video whose features are the means of its `samples`, weighted by duration."""
    means = {modality: value.average_by_video(value.vectors) for modality, value in samples.items()}
    return create_video(model, name, means, samples, reason)


def _round_seconds(time: float) -> float | None:
    return None if math.isnan(time) else round(float(time), 3)


def _find_moments(model: Model, video: ExtractedVideo, columns: np.ndarray) -> list[list[dict[str, Any]]]:
    """Return the moments of each concept in `columns`, by descending score."""
    offsets = compute_threshold_logits(model.thresholds, [model.concepts[column] for column in columns])
    hits = pooling.locate_moments(video.timeline, model.score_segments(video.timeline)[:, columns] - offsets)
    scores = compute_probabilities(hits["logit"] + offsets[hits["column"]])
    moments: list[list[dict[str, Any]]] = [[] for _ in columns]
    for row in np.argsort(-scores, kind="stable"):
        interval = {name: _round_seconds(hits[name][row]) for name in ("start", "end")}
        moments[hits["column"][row]].append(interval | {"score": float(scores[row])})
    return moments


def _describe_concept(model: Model, name: str, score: float) -> dict[str, Any]:
    if not model.thresholds:
        return {"concept": name, "score": score}
    threshold = model.thresholds.get(name, DEFAULT_THRESHOLD)
    is_positive = threshold is not None and score >= threshold
    return {"concept": name, "score": score, "threshold": threshold, "is_positive": is_positive}


def build_prediction(model: Model, video: ExtractedVideo, top: int, with_moments: bool) -> dict[str, Any]:
    if video.error:
        return {"video": video.name, "error": video.error, "concepts": []}
    columns, logits = select_top_concepts(model.score_videos(video.timeline), top)
    scores = zip(columns[0].tolist(), compute_probabilities(logits)[0].tolist(), strict=True)
    concepts = [_describe_concept(model, model.concepts[column], score) for column, score in scores]
    if with_moments:
        for concept, hits in zip(concepts, _find_moments(model, video, columns[0]), strict=True):
            concept["moments"] = hits
    return {"video": video.name} | ({"note": video.note} if video.note else {}) | {"concepts": concepts}
