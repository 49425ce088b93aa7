"""What a user could do with a job's stored features: zero-shot classification or ridge regression."""

import functools
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import log_softmax
from scipy.stats import zscore
from sklearn.linear_model import Ridge
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GroupKFold, cross_val_predict

import pipeline
from pipeline.apps.commands.reading import open_stored_results
from pipeline.config.loading import load_job
from pipeline.encoders import prompts
from pipeline.encoders.settings import EncoderSettings
from pipeline.models.normalizer import Scaling

_TEXT_ENCODERS = {"rgb": "siglip2", "motion": "xclip"}


def build_indicator_matrix(pairs, video_ids, concepts):
    """Return a (videos, concepts) mask of the rows of a table with the columns id and concept."""
    listed = set(pairs.select("id", "concept").iter_rows())
    return np.array([[(video_id, concept) in listed for concept in concepts] for video_id in video_ids])


@functools.cache
def _embed_names(encoder, concepts):
    """Return (concepts, feature_dim) unit vectors, from webly's own templates."""
    templates = prompts.select_templates(len(concepts))
    texts = [template.format(name) for name in concepts for template in templates]
    vectors = prompts.embed_texts(EncoderSettings(encoder=encoder), texts)
    return prompts.normalize_l2(vectors.reshape(len(concepts), len(templates), -1).mean(1))


@dataclass
class StoredJob:
    """A finished job's features, labels and ground truth. The `score_` methods return (test videos, concepts)."""

    concepts: list[str]
    video_ids: np.ndarray
    features: dict[str, np.ndarray]  # (videos, feature_dim) means
    segment_features: dict[str, np.ndarray]  # (segments, feature_dim); of a short video, its mean
    segment_videos: np.ndarray
    is_test: np.ndarray
    groups: np.ndarray
    labels: np.ndarray
    ground_truth: np.ndarray

    @classmethod
    def load(cls, job_path, *overrides):
        job = load_job(job_path, overrides)
        with open_stored_results(job, "duplicates") as job_plan:
            context = job_plan.context
            rows, timelines = zip(
                *(shard.read_timeline() for shard in context.feature_store.content.list_shards("all")), strict=True
            )
            rows = pl.concat(rows).join(
                context.catalog.get_all_rows().select("id", "test"), on="id", maintain_order="left"
            )
        features = {name: np.vstack([timeline.means[name] for timeline in timelines]) for name in timelines[0].means}
        features = {name: values for name, values in features.items() if values.any()}
        segment_features = features
        segment_videos = np.arange(len(rows))
        if np.median(np.concatenate([timeline.video_durations for timeline in timelines])) > 30:
            segment_features = {name: np.vstack([t.features[name] for t in timelines]) for name in features}
            segment_videos = np.repeat(segment_videos, np.concatenate([timeline.counts for timeline in timelines]))
        labels = pl.DataFrame(pipeline.export(job_path, "labels", None, *overrides))
        ground_truth = pl.read_csv(job.truth, infer_schema=False)
        return cls(
            context.concept_names,
            rows["id"].to_numpy(),
            features,
            segment_features,
            segment_videos,
            rows["test"].to_numpy(),
            rows["group"].to_numpy(),
            build_indicator_matrix(labels, rows["id"], context.concept_names),
            build_indicator_matrix(ground_truth, rows["id"], context.concept_names),
        )

    def compute_aps(self, scores, columns=slice(None)):
        """Return the test AP of each concept in `columns`; NaN for one without a true test video."""
        ground_truth = self.ground_truth[self.is_test][:, columns]
        pairs = zip(ground_truth.T, scores.T, strict=True)
        return np.array([average_precision_score(true, score) if true.any() else np.nan for true, score in pairs])

    @functools.cached_property
    def _normalized(self):
        scalings = {
            name: Scaling.fit(values[~self.is_test], standardize=True) for name, values in self.features.items()
        }
        x = np.hstack([scalings[name](values) * values.shape[1] ** 0.25 for name, values in self.features.items()])
        return x / np.linalg.norm(x, axis=1).mean()

    def _tune_ridge(self, labels):
        """Return the penalty, and its held-out scores, that are best on the pseudo labels."""
        x = self._normalized[~self.is_test]
        folds = GroupKFold(5, shuffle=True, random_state=0)
        held_out = {
            penalty: cross_val_predict(
                Ridge(penalty), x, labels.astype("f4"), groups=self.groups[~self.is_test], cv=folds
            )
            for penalty in (0.25, 1, 4, 16)
        }
        has_labels = labels.any(0)
        return max(
            held_out.items(), key=lambda item: average_precision_score(labels[:, has_labels], item[1][:, has_labels])
        )

    def score_ridge(self):
        labels = self.labels[~self.is_test]
        model = Ridge(self._tune_ridge(labels)[0]).fit(self._normalized[~self.is_test], labels)
        return model.predict(self._normalized[self.is_test])

    def score_zero_shot(self, columns=slice(None)):
        """Return the scores without and with a softmax over the concepts, or nothing if no encoder reads text.

        Each encoder's cosine is that of the video's best segment, standardized per concept. The encoders are summed.
        """
        per_encoder = []
        for modality, encoder in _TEXT_ENCODERS.items():
            if modality in self.features:
                names = _embed_names(encoder, tuple(self.concepts))[columns]
                cosines = prompts.normalize_l2(self.segment_features[modality]) @ names.T
                best = np.maximum.reduceat(cosines, np.unique(self.segment_videos, return_index=True)[1])
                per_encoder.append(zscore(best[self.is_test]))
        return [sum(per_encoder), log_softmax(sum(per_encoder), axis=1)] if per_encoder else []
