"""The default learner where no encoder reads the names."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.optimize
import torch
from scipy.special import expit
from sklearn.metrics import average_precision_score, roc_auc_score

from pipeline.encoders import background
from pipeline.encoders.prompts import normalize_l2
from pipeline.models.pooling import Pooling
from pipeline.models.timeline import Segments
from pipeline.storage.state import load_state, save_state
from pipeline.training.checkpointing import Callbacks
from pipeline.training.cotraining import noise_model
from pipeline.training.cotraining.label_probabilities import fit_level_logits
from pipeline.training.data import Prompts
from pipeline.training.fit import fit_model
from pipeline.training.segments import Bags
from pipeline.training.settings import TrainSettings
from tests.support import corpora
from tests.support.projects import ROOT


@pytest.mark.parametrize("noise", [0.0, 0.4, 0.8])
def test_the_noise_rate_is_found_and_the_model_is_no_worse_than_a_tuned_batch(noise):
    corpus = corpora.generate_corpus(2, noise=noise)
    result = corpus.fit()
    pairs = corpus.data.pairs
    best = max(corpus.compute_map(corpus.fit(method="batch", weight_decay=decay)) for decay in (0, 1, 10))
    assert corpus.compute_map(result) >= best - 0.003
    assert 1 - result.selection.score.mean() == pytest.approx(noise, abs=0.1)
    assert not noise or roc_auc_score(corpus.ground_truth[pairs.row_id, pairs.concept], result.selection.score) > 0.95


@pytest.mark.parametrize("method", ["auto", "mmco"])
def test_scores_are_probabilities(method):
    corpus = corpora.generate_corpus(3, videos=4000, signal=0.5)
    probabilities = expit(corpus.predict_logits(corpus.fit(method=method)))
    for low, high in ((0, 0.2), (0.2, 0.8), (0.8, 1.1)):
        in_band = (low <= probabilities) & (probabilities < high)
        assert corpus.test_ground_truth[in_band].mean() == pytest.approx(probabilities[in_band].mean(), abs=0.12)


def test_three_positives_suffice_and_a_modality_of_noise_does_no_harm():
    corpus = corpora.generate_corpus(4, signal=1.2)
    expected = corpus.compute_map(corpus.fit())
    for features in (corpus.features, corpus.test_features):
        features["noise"] = 50 * np.random.default_rng(0).standard_normal((len(features["rgb"]), 64), np.float32)
        features["text"] = features.pop("text")
    result = corpus.fit()
    assert corpus.compute_map(result) > expected - 0.01 and result.fitted_values["voter_weights"]["noise"] < 0.01
    corpus.labels[:, 0] = corpus.ground_truth[:, 0] & (corpus.ground_truth[:, 0].cumsum() <= 3)
    assert roc_auc_score(corpus.test_ground_truth[:, 0], corpus.predict_logits(corpus.fit())[:, 0]) > 0.85


def create_scarce_corpus(title_signal):
    """Titles match 10% of the true pairs. The others' text features point towards the name by `title_signal`."""
    corpus = corpora.generate_corpus(7, noise=0.0, signal=0.7)
    generator = np.random.default_rng(0)
    corpus.labels &= generator.random(corpus.labels.shape) < 0.1
    names, generic = (normalize_l2(generator.standard_normal((n, 48), np.float32)) for n in (6, len(background.TERMS)))
    noise = generator.standard_normal((len(corpus.ground_truth), 48), np.float32)
    corpus.features["text"] = (title_signal * corpus.ground_truth @ names + noise).astype("f4")
    corpus.prompts = {"text": Prompts(names, names, generic)}
    return corpus


def test_the_meaning_of_titles_recovers_missed_positives_for_both_solvers():
    corpus = create_scarce_corpus(title_signal=4)
    maps = {method: corpus.compute_map(corpus.fit(method=method)) for method in ("auto", "mmco", "online-well")}
    assert maps["auto"] > corpus.compute_map(corpus.fit(voters=["concat"])) + 0.04
    assert maps["mmco"] > maps["online-well"] + 0.04 and maps["mmco"] == pytest.approx(maps["auto"], abs=0.03)


def test_titles_without_meaning_do_no_harm():
    corpus = create_scarce_corpus(title_signal=0)
    without_text = corpus.fit(voters=["concat", "rgb", "audio"])
    assert corpus.compute_map(corpus.fit()) > corpus.compute_map(without_text) - 0.01


def test_a_concept_whose_matches_look_like_any_video_is_not_learned():
    corpus = corpora.generate_corpus(8, noise=0.0, signal=1.2)
    corpus.labels[:, 0] = np.random.default_rng(0).random(len(corpus.labels)) < 0.05
    assert corpus.fit().concept_stats["learned"].tolist() == [False] + [True] * 5


def test_concepts_of_one_group_compete_and_others_do_not():
    corpus = corpora.generate_corpus(9, noise=0.0, signal=0.4)
    independent = corpus.fit()
    corpus.concept_groups = np.array([0, 0, 0, 1, 1, -1])
    grouped = corpus.fit()
    expected = (corpus.concept_groups[:, None] == corpus.concept_groups) & ~np.eye(6, dtype=bool)
    assert not independent.fitted_values["competition"]
    assert np.array_equal(grouped.classifier.excludes, expected[:, grouped.classifier.competitors])


def test_annotations_overturn_swapped_titles():
    corpus = corpora.generate_corpus(10, noise=0.0, signal=1.2)
    corpus.labels[:, [0, 1]] = corpus.labels[:, [1, 0]]
    corpus.annotations = corpus.ground_truth * (corpus.ground_truth.cumsum(0) <= 20) * (np.arange(6) < 2)
    assert average_precision_score(corpus.test_ground_truth[:, :2], corpus.predict_logits(corpus.fit())[:, :2]) > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_the_gradient_of_the_noise_model_is_that_of_its_loss(seed):
    generator = np.random.default_rng(seed)
    scores = torch.from_numpy(generator.standard_normal((3, 200), np.float32))
    weights = [torch.from_numpy(scale * generator.random((3, 200), np.float32)) for scale in (0.1, 1, 0.05, 0.2)]
    histograms = noise_model.ScoreHistograms(*noise_model.histogram_dense(scores, weights), torch.ones(3))
    objective = noise_model.NegativeLogPosterior(histograms)
    point = generator.standard_normal(16)
    expected = scipy.optimize.approx_fprime(point, lambda variables: objective(variables)[0], 1e-5)
    np.testing.assert_allclose(objective(point)[1], expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_a_level_gets_its_likelihood_ratio(seed):
    generator = np.random.default_rng(seed)
    logits = generator.normal(-2, 3, 50_000)
    is_true = generator.random(len(logits)) < expit(logits)
    levels = (generator.random(len(logits)) < np.where(is_true, 0.6, 0.1)).astype(int)
    weights = np.ones(len(logits))
    np.testing.assert_allclose(fit_level_logits(logits, levels, weights, 2), np.log([0.4 / 0.9, 6]), atol=0.25)
    np.testing.assert_allclose(fit_level_logits(logits, generator.permutation(levels), weights, 2), 0, atol=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_training_pools_segments_as_a_saved_model_does(seed):
    generator = np.random.default_rng(seed)
    counts = generator.integers(1, 9, 20)
    lengths = generator.uniform(1, 9, counts.sum())
    segments = Segments(counts, np.column_stack([np.zeros_like(lengths), lengths]).astype("f4"))
    logits = 5 * generator.standard_normal((counts.sum(), 3), np.float32)
    log_fraction = np.log(segments.segment_durations / segments.video_durations[segments.video_indices]).astype("f4")
    bags = Bags(torch.from_numpy(segments.video_indices), torch.from_numpy(log_fraction), len(counts))
    np.testing.assert_allclose(
        bags.pool_logits(torch.from_numpy(logits.T)).T, Pooling.from_weight(1).pool_logits(segments, logits), atol=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "checkpoint_index"),
    [({"method": "mmco", "recipe": "paper", "hidden": 8, "epochs": 10}, 6), ({"method": "mmco", "epochs": 10}, 20)]
    + [({}, index) for index in (3, 9)],
)
def test_training_resumed_from_a_checkpoint_gives_the_same_model(tmp_path, settings, checkpoint_index):
    corpus = corpora.generate_corpus(5, videos=1000)
    checkpoints = []

    def save_checkpoint(state):
        checkpoints.append(len(state))
        if len(checkpoints) == checkpoint_index:
            save_state(str(tmp_path / "state"), state)

    arguments = (corpus.data, corpus.read_blocks, TrainSettings(**settings))
    callbacks = Callbacks(on_checkpoint=save_checkpoint)
    expected = fit_model(*arguments, callbacks=callbacks)
    pass_count = len(checkpoints)
    resumed = fit_model(*arguments, callbacks=callbacks, state=load_state(str(tmp_path / "state")))
    assert len(checkpoints) == 2 * pass_count - checkpoint_index
    np.testing.assert_allclose(resumed.classifier.weight, expected.classifier.weight, atol=1e-5)
    np.testing.assert_allclose(resumed.selection.weight, expected.selection.weight, atol=1e-5)


def test_auto_does_not_import_the_pytorch_compiler():
    code = "import sys; from tests.support import corpora; corpora.generate_corpus(0).fit(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "pipeline.training.cotraining.learner" in modules and "torch._dynamo" not in modules
