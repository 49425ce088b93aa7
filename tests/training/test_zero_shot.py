"""The default learner where an encoder reads the concepts' names."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import average_precision_score

from pipeline.encoders import background
from pipeline.encoders.prompts import normalize_l2
from pipeline.models.linear import CompetingClassifier, compute_logsumexp_of_others
from tests.support.corpora import JointEmbedding

PRESENT = list(range(JointEmbedding.PRESENT_CLASSES))
ABSENT = 7


def predict_logits(corpus, **settings):
    return corpus.predict_logits(corpus.fit(**settings))


@pytest.mark.parametrize("seed", range(3))
def test_competition_gives_a_softmax_even_for_extreme_scores(seed):
    scores = np.random.default_rng(seed).standard_normal((50, 7), np.float32) * 4.0**seed
    expected = softmax(np.column_stack([scores, np.full(50, 0.5)]), axis=1)[:, :-1]
    concepts = np.arange(7)
    excludes = ~np.eye(7, dtype=bool)
    classifier = CompetingClassifier(np.eye(7), np.zeros(7), 0.5, concepts, concepts, excludes, np.ones(7), np.zeros(7))
    np.testing.assert_allclose(expit(classifier.compute_logits(scores)), expected, atol=1e-6)
    np.testing.assert_allclose(expit(scores - compute_logsumexp_of_others(scores, 0.5)), expected, atol=1e-5)


@pytest.mark.parametrize(("recall", "min_gain"), [(0.0, 0.0), (0.2, 0.02)])
def test_weak_names_are_improved_by_titles_and_unharmed_without(recall, min_gain):
    corpus = JointEmbedding(0, name_error=1.5, noise=2.0).create_corpus(PRESENT, recall)
    result = corpus.fit()
    zero_shot_logits = result.zero_shot_classifier.compute_logits(result.normalizer(corpus.test_features))
    assert corpus.compute_map(result) > average_precision_score(corpus.test_ground_truth, zero_shot_logits) + min_gain


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("others", [[], PRESENT])
def test_an_absent_concept_is_found_in_no_video_and_is_not_learned(seed, others):
    corpus = JointEmbedding(seed).create_corpus([ABSENT, *others], recall=0.2)
    result = corpus.fit()
    assert (corpus.predict_logits(result)[:, 0] >= 0).mean() < 0.005 and not result.concept_stats["learned"][0]


@pytest.mark.parametrize("seed", range(2))
def test_a_lone_concept_that_no_title_names_is_found_in_its_own_videos(seed):
    corpus = JointEmbedding(seed).create_corpus([0])
    is_accepted = predict_logits(corpus) >= 0
    true_positives = (is_accepted & corpus.test_ground_truth).sum()
    assert true_positives / is_accepted.sum() > 0.9 and true_positives / corpus.test_ground_truth.sum() > 0.8


def test_a_synonym_and_a_parent_leave_other_concepts_alone_and_are_found_with_their_children():
    space = JointEmbedding(0)
    sports = [background.TERMS.index(term) for term in ("sports", "golf", "tennis")]
    space.background[sports[1:]] = space.names[:2]
    space.background[sports[0]] = normalize_l2(space.names[:2].sum(0) + space.draw_directions(1)[0])
    synonym = normalize_l2(space.names[0] + 0.4 * space.draw_directions(1)[0])
    plain = space.create_corpus(PRESENT, recall=0.2)
    names = np.vstack([space.names[PRESENT], synonym, space.background[sports[0]]])
    before = predict_logits(plain)
    after = predict_logits(space.create_corpus([*PRESENT, ABSENT, ABSENT], recall=0.2, names=names))
    aps = [average_precision_score(plain.test_ground_truth, logits[:, :6], average=None) for logits in (before, after)]
    np.testing.assert_allclose(*aps, atol=0.01)
    np.testing.assert_allclose((after[:, :6] >= 0).sum(0), (before >= 0).sum(0), rtol=0.1)
    assert (after[plain.test_ground_truth[:, 0], 6] >= 0).mean() > 0.8
    assert (after[plain.test_ground_truth[:, :2].any(1), 7] >= 0).mean() > 0.8


@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_concepts_that_the_content_cannot_separate_get_even_odds(seed, has_names):
    space = JointEmbedding(seed)
    space.videos = [({"rgb": x["rgb"][classes == 0]}, classes[classes == 0]) for x, classes in space.videos]
    names = normalize_l2(space.centers[0] + 0.8 * space.draw_directions(2))
    corpus = space.create_corpus([0, 0], recall=0.9, names=names)
    is_first = np.random.default_rng(1).random(len(corpus.labels)) < 0.5
    corpus.labels &= np.column_stack([is_first, ~is_first])
    corpus.prompts = corpus.prompts if has_names else {}
    probabilities = expit(predict_logits(corpus))[corpus.test_ground_truth]
    assert 0.3 < probabilities.mean() < 0.7 and (probabilities > 0.9).mean() < 0.05


def test_titles_take_over_from_names_that_mean_nothing():
    corpus = JointEmbedding(2, name_error=100).create_corpus(PRESENT, recall=0.5)
    with_names = corpus.compute_map(corpus.fit())
    corpus.prompts = {}
    assert with_names > corpus.compute_map(corpus.fit()) - 0.02


@pytest.mark.parametrize("recall", [0.0, 0.3])
def test_twenty_annotations_each_overturn_two_swapped_names(recall):
    corpus = JointEmbedding(0).create_corpus(PRESENT, recall)
    swapped = [1, 0, 2, 3, 4, 5]
    ground_truth = corpus.ground_truth[:, swapped]
    corpus.annotations = ground_truth * (ground_truth.cumsum(0) <= 20) * (np.arange(6) < 2)
    logits = predict_logits(corpus)[:, :2]
    assert average_precision_score(corpus.test_ground_truth[:, swapped][:, :2], logits) > 0.9
    assert (logits[corpus.test_ground_truth[:, :2]] >= 0).mean() < 0.1


def test_videos_like_those_annotated_as_wrong_are_rejected():
    corpus = JointEmbedding(0).create_corpus(PRESENT)
    corpus.annotations = -1 * corpus.ground_truth * (corpus.ground_truth.cumsum(0) <= 45) * (np.arange(6) == 0)
    is_accepted = predict_logits(corpus) >= 0
    assert is_accepted[corpus.test_ground_truth[:, 0], 0].mean() < 0.2
    assert is_accepted[corpus.test_ground_truth[:, 1], 1].mean() > 0.8


def test_titles_do_not_reweight_the_encoders_that_read_names():
    corpus = JointEmbedding(0, noise=3.0).create_corpus(PRESENT, recall=0.5)
    corpus.features["audio"] = np.random.default_rng(1).standard_normal(corpus.features["rgb"].shape, np.float32)
    assert corpus.fit().fitted_values["modality_weights"]["audio"] < 0.7 * 0.5**0.5
    corpus.prompts["audio"] = corpus.prompts["rgb"]
    assert corpus.fit().fitted_values["modality_weights"]["audio"] == pytest.approx(0.5**0.5)
