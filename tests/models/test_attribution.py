"""Shapley values of scores, against their definition and against what the learner was given."""

import dataclasses
import itertools
import math

import numpy as np
import pytest

from pipeline.encoders.prompts import normalize_l2
from pipeline.models.attribution import attribute_score, compute_shapley_values
from pipeline.models.fusion import Fusion
from pipeline.models.kernel import KernelClassifier, LocalizedSvm
from pipeline.models.linear import CompetingClassifier, LinearClassifier, SoftmaxClassifier
from pipeline.models.model import Branch, Model, compute_probabilities
from pipeline.models.normalizer import Normalizer, Scaling
from pipeline.models.pooling import Pooling
from pipeline.models.timeline import Samples, Timeline
from tests.support.corpora import JointEmbedding

FEATURE_DIMS = {"rgb": 5, "motion": 4, "audio": 3}
COLUMNS = np.arange(4)


def generate_model(kind, random):
    def draw_normal(*shape):
        return random.standard_normal(shape, np.float32)

    normalizer = Normalizer({name: Scaling.fit(draw_normal(20, dim) + 1) for name, dim in FEATURE_DIMS.items()})
    linear = draw_normal(4, 12), draw_normal(4)
    scalar = np.array(0.5, np.float32)
    classifiers = {
        "linear": LinearClassifier(*linear),
        "competing": CompetingClassifier(
            *linear, scalar, COLUMNS, COLUMNS, ~np.eye(4, dtype=bool), draw_normal(4), draw_normal(4)
        ),
        "softmax": SoftmaxClassifier(*linear, scalar, scalar, scalar, COLUMNS, draw_normal(4)),
        "kernel": KernelClassifier(draw_normal(9, 12) / 2, draw_normal(4, 9), draw_normal(4), scalar),
        "localized": LocalizedSvm(draw_normal(9, 12) / 2, draw_normal(4, 9), scalar, scalar),
    }
    classifier = classifiers.get(kind, classifiers["competing"])
    name_weight = draw_normal(4, 12) if isinstance(classifier, LinearClassifier) else None
    branches = (Branch(normalizer, classifier, COLUMNS, name_weight),)
    if kind == "adapted":
        source = branches[0].select_concepts(np.array([3, 0, 1]), draw_normal(3), COLUMNS[:3])
        branches = (source, Branch(normalizer, classifiers["kernel"], COLUMNS))
    fusion = (
        Fusion(COLUMNS[:2], np.array([[1, 2], [0, 3]]), draw_normal(2, 2, 4), draw_normal(2, 2))
        if kind == "fused"
        else None
    )
    return Model(list("abcd"), branches, fusion, pooling=Pooling.from_weight(1.0))


def generate_timeline(random, segment_count, missing):
    times = 9.0 * (np.arange(segment_count)[:, None] + np.arange(2))
    samples = {
        name: Samples.from_video(times, random.standard_normal((segment_count, dim), np.float32) * (name != missing))
        for name, dim in FEATURE_DIMS.items()
    }
    return Timeline.from_samples({name: item.average_by_video(item.vectors) for name, item in samples.items()}, samples)


def score_coalition(model, timeline, coalition):
    """Return the log-odds of a model that is rebuilt from the coalition's weights, or given only its modalities."""
    branches = []
    for branch in model.branches:
        if branch.name_weight is None:
            scalings = {
                name: dataclasses.replace(scaling, norm=scaling.norm * (name in coalition))
                for name, scaling in branch.normalizer.scalings.items()
            }
            branches.append(dataclasses.replace(branch, normalizer=Normalizer(scalings)))
            continue
        mask = np.repeat([name in coalition for name in FEATURE_DIMS], list(FEATURE_DIMS.values()))
        weight = (branch.classifier.weight - branch.name_weight) * mask + branch.name_weight * ("name" in coalition)
        branches.append(dataclasses.replace(branch, classifier=dataclasses.replace(branch.classifier, weight=weight)))
    return dataclasses.replace(model, branches=tuple(branches)).score_videos(timeline)[0]


@pytest.mark.parametrize("kind", ["linear", "competing", "softmax", "kernel", "localized", "adapted", "fused"])
@pytest.mark.parametrize(("segment_count", "missing"), [(1, None), (2, "rgb"), (4, "audio")])
def test_the_terms_are_the_shapley_values_of_the_score(kind, segment_count, missing):
    random = np.random.default_rng(segment_count)
    model = generate_model(kind, random)
    timeline = generate_timeline(random, segment_count, missing)
    players = {*FEATURE_DIMS, "name"}
    coalitions = [frozenset(members) for size in range(5) for members in itertools.combinations(players, size)]
    logits = {coalition: score_coalition(model, timeline, coalition)[1] for coalition in coalitions}
    probabilities = {coalition: compute_probabilities(logit) for coalition, logit in logits.items()}
    attributions = attribute_score(model, timeline, 1, model.score_videos(timeline)[0, 1].item())
    for attribution, values in zip(attributions, (probabilities, logits), strict=True):
        expected = {
            player: sum(
                (values[others | {player}] - values[others]) / (4 * math.comb(3, len(others)))
                for others in coalitions
                if player not in others
            )
            for player in players
        }
        assert attribution.modalities | {"name": attribution.name} == pytest.approx(expected, abs=1e-5)
        assert attribution.baseline == pytest.approx(values[frozenset()], abs=1e-5)
        assert attribution.modalities.get(missing, 0) == 0


def test_sampled_values_are_exact_for_interactions_of_pairs():
    random = np.random.default_rng(0)
    interactions = random.standard_normal((12, 12))
    values = compute_shapley_values(range(12), lambda members: interactions[list(members)][:, list(members)].sum())
    assert list(values.values()) == pytest.approx((interactions.sum(0) + interactions.sum(1)) / 2)


@pytest.mark.parametrize("settings", [{}, {"without": ["competition"]}, {"method": "mmco", "epochs": 1}])
def test_the_name_weight_is_the_part_that_the_names_vote(settings):
    space = JointEmbedding(0)
    corpus = space.create_corpus(np.arange(6), recall=0.8)
    result = corpus.fit(**settings)
    directions = normalize_l2(space.names[:6] - space.background.mean(0))
    assert normalize_l2(result.name_weight) == pytest.approx(directions, abs=1e-4)
    learned_weight = result.classifier.weight - result.name_weight
    assert (np.linalg.norm(learned_weight, axis=1) > 0.1 * np.linalg.norm(result.name_weight, axis=1)).all()
    result = corpus.fit(**settings, hyperparameters={"head_weight": 1e-7})
    assert result.name_weight == pytest.approx(result.classifier.weight, abs=1e-4)
