"""Generated training problems, for the learners alone."""

from dataclasses import dataclass, field

import numpy as np
from sklearn.metrics import average_precision_score

from pipeline.encoders import background
from pipeline.encoders.prompts import normalize_l2
from pipeline.training.data import LabelPairs, Prompts, TrainingData, VideoBlock
from pipeline.training.fit import fit_model
from pipeline.training.settings import TrainSettings


@dataclass
class Corpus:
    features: dict
    ground_truth: np.ndarray  # (videos, concepts)
    labels: np.ndarray
    is_hard: np.ndarray  # (videos,) the content features have no signal
    test_features: dict
    test_ground_truth: np.ndarray
    prompts: dict = field(default_factory=dict)
    annotations: np.ndarray | None = None  # (videos, concepts) of 1, -1 and 0
    concept_groups: np.ndarray | None = None

    @property
    def data(self):
        annotations = np.zeros(self.labels.shape) if self.annotations is None else self.annotations
        video, concept = (indices.copy() for indices in np.nonzero(self.labels | (annotations != 0)))
        confidence = np.ones(len(video), np.float32)
        annotation = annotations[video, concept].astype(np.int8)
        pairs = LabelPairs(video, video, concept, confidence, annotation, self.labels[video, concept])
        feature_dims = {name: values.shape[1] for name, values in self.features.items()}
        return TrainingData(
            *self.labels.shape, pairs, feature_dims, 0, self.prompts, concept_groups=self.concept_groups
        )

    @property
    def block(self):
        row_ids = np.arange(len(self.ground_truth))
        return VideoBlock(row_ids, row_ids, row_ids, self.features)

    def read_blocks(self, pass_number):
        return iter([self.block])

    def fit(self, **settings):
        return fit_model(self.data, self.read_blocks, TrainSettings(**settings))

    def predict_logits(self, result):
        return result.classifier.compute_logits(result.normalizer(self.test_features))

    def compute_map(self, result):
        return average_precision_score(self.test_ground_truth, self.predict_logits(result))


def generate_corpus(seed, videos=1500, concepts=6, noise=0.4, hard=0.0, signal=0.7):
    """Return a corpus in which a fraction `hard` of the videos has signal only in text, and as many only in content."""
    generator = np.random.default_rng(seed)
    feature_dims = {"rgb": 24, "audio": 12, "text": 12}
    centers = {name: generator.standard_normal((2 * concepts, dim)) for name, dim in feature_dims.items()}

    def draw_videos(count, hard):
        classes = generator.integers(2 * concepts, size=count)
        draws = generator.random(count)
        is_shown = {"rgb": draws >= hard, "audio": draws >= hard, "text": draws < 1 - hard}
        features = {}
        for name, center in centers.items():
            content = signal * center[classes] * is_shown[name][:, None]
            features[name] = (content + generator.standard_normal((count, feature_dims[name]))).astype("f4")
        return features, classes[:, None] == np.arange(concepts), draws < hard

    features, ground_truth, is_hard = draw_videos(videos, hard)
    is_false = generator.random(ground_truth.shape) < ground_truth.mean() * noise / (1 - noise) / (
        1 - ground_truth.mean()
    )
    return Corpus(features, ground_truth, ground_truth | is_false, is_hard, *draw_videos(3000, 0)[:2])


class JointEmbedding:
    """A space of videos and texts, in which each generic prompt and each of eight classes has a direction.

    A name points `name_error` away from its class. Classes 6 and 7 are in no video.
    """

    FEATURE_DIM = 96
    PRESENT_CLASSES = 6

    def __init__(self, seed, name_error=0.6, noise=1.5):
        self.generator = np.random.default_rng(seed)
        self.noise = noise
        self.centers = self.draw_directions(8)
        self.names = normalize_l2(self.centers + name_error * self.draw_directions(8))
        self.background = self.draw_directions(len(background.TERMS))
        self.videos = [self._draw_videos(count) for count in (900, 1500)]

    def draw_directions(self, count):
        return normalize_l2(self.generator.standard_normal((count, self.FEATURE_DIM), np.float32))

    def _draw_videos(self, count):
        classes = self.generator.integers(self.PRESENT_CLASSES, size=count)
        return {"rgb": self.centers[classes] + np.float32(self.noise) * self.draw_directions(count)}, classes

    def create_corpus(self, classes, recall=0.0, names=None):
        """Return the corpus of a list of concepts, whose titles name `recall` of the true pairs."""
        (features, video_classes), (test_features, test_classes) = self.videos
        ground_truth = video_classes[:, None] == classes
        labels = ground_truth & (np.random.default_rng(0).random(len(ground_truth)) < recall)[:, None]
        names = self.names[classes] if names is None else names
        prompts = {"rgb": Prompts(names, names, self.background)}
        is_hard = np.zeros(len(ground_truth), bool)
        return Corpus(
            dict(features),
            ground_truth,
            labels,
            is_hard,
            dict(test_features),
            test_classes[:, None] == classes,
            prompts,
        )
