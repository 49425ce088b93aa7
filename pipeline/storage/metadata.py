"""The schema of the manifest metadata of each kind of artifact.

The keys are the stored ones, so they must not be renamed. Any key may be absent: an artifact has no metadata until it
is computed, and earlier releases wrote fewer keys.
"""

from typing import Any, TypedDict


class CatalogMetadata(TypedDict, total=False):
    stamp: str  # a hash of the source's listing and the metadata files; empty after a storage error
    settings: str  # the signature of the job's catalog settings
    revision: int
    next_shard: int  # the lowest shard number that has never been used
    widths: dict[str, int]  # the feature dimension of each imported modality
    stands_for: list[float]  # the sampling weights of labeled and of unlabeled videos under a `budget`
    file_notes: list[str]  # the subset of `notes` that reading the source's files produced
    notes: list[str]


class FeatureMetadata(TypedDict, total=False):
    width: int  # the feature dimension
    precisions: list[str]  # that the encoder has run in
    # The other keys complete an `EncoderSpec`. Imported and text features have none of them.
    revision: str | None  # of the encoder's weights
    sampling: dict[str, Any]
    calibration: Any  # of int8 quantization: a dictionary, or None
    reads_text: bool


class LabelMetadata(TypedDict, total=False):
    concepts: list[str]
    matches: list[int]  # the number of labeled training videos, by concept
    counted: list[object]  # the identity of the labels that `matches` was counted from
    notes: list[str]


class ShardedMetadata(FeatureMetadata, LabelMetadata):
    """A sharded artifact holds either features or labels."""


class FittedMetadata(TypedDict, total=False):
    corpus: int  # the number of training videos with text at the time of fitting
    tests: int  # the digest of the test videos, when they were last checked for leakage
    revision: int


class DuplicatesMetadata(TypedDict, total=False):
    holdout: bool  # whether the `holdout` setting made the split
    has_older_rulers: bool  # whether the hashers were fitted on fewer training videos than were grouped


class SignatureMetadata(TypedDict, total=False):
    inputs: str  # the prefix key of the videos that the hashers were fitted on
    video_count: int


class ModelMetadata(TypedDict, total=False):
    method: str
    revision: int
    settings: dict[str, Any]
    videos: int  # the number of training videos
    stages: int  # the number of selection stages
    curve: list[dict[str, float]]
    chosen: dict[str, Any]  # the hyperparameters or methods that training selected
    concepts: dict[str, list[Any]]  # per-concept statistics by name; None stands for NaN
    fused: list[str]  # the concepts that fusion applies to
    unmarked: str | None  # the key that the model would have without annotations


class UpdateStateMetadata(TypedDict, total=False):
    model: str  # the key of the last model
    inputs: str  # the prefix key of its training videos
    # The other keys describe the last full fit.
    annotations: str | None
    layout: str  # a hash of its concepts and modalities
    video_count: int
    label_counts: list[int]


class EvaluationMetadata(TypedDict, total=False):
    model: str
    revision: int
    metrics: dict[str, float]
    baselines: dict[str, dict[str, float]]  # `chance` and `zero_shot`, each by metric
    ap: dict[str, float]  # by concept
    ap_baselines: dict[str, dict[str, float]]
    video_count: int
    has_zero_shot: bool
    selection_curve: list[dict[str, float]]
    notes: list[str]
    card_notes: list[str]  # the notes that name no video and no file, which the model card may show
    weights: str  # the weights file of the model whose score statistics the entries hold
    directory: str  # of this artifact, relative to the output


class CandidatesMetadata(TypedDict, total=False):
    weights: str  # the weights file of the model that scored the review's candidates
