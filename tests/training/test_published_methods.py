"""The equations of the MMCo paper, and the methods that implement it exactly."""

import math

import numpy as np
import pytest
import torch

from pipeline.training import equations
from pipeline.training.baselines.heads import Head
from pipeline.training.baselines.rules import SELECTION_RULES
from pipeline.training.data import LabelPairs, TrainingData
from pipeline.training.distributed import DistributedContext
from pipeline.training.loss_queues import LossQueues
from tests.support import corpora

T = torch.tensor
NAN = math.nan


def test_equation_3():
    assert equations.compute_self_paced_weight(T([0.0, 0.5, 2.0, 3.0]), T(2.0)).tolist() == [1, 0.75, 0, 0]


def test_equation_4():
    # The probabilities are 1/2 and 3/4: 0.5 ln 2 for the positive, and ln 4 for the negative.
    loss = equations.compute_weighted_loss(T([0.5, 1.0]), T([0.0, math.log(3)]), T([1.0, 0.0]))
    assert float(loss) == pytest.approx(2.5 * math.log(2))


def test_equation_5():
    weights = equations.compute_cotraining_weight(T([1, 1 / 2, 1 / 4, 1 / 8]), T(math.log(4)))
    assert weights.tolist() == pytest.approx([1, 0.5, 0, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("voting", "expected"), [("max", [0.8, 0.6]), ("average", [0.5, 0.6]), ("product", [0.16, 0.36])]
)
def test_equation_6_with_a_head_that_abstains(voting, expected):
    assert equations.vote_confidences(T([[0.2, 0.6], [0.8, NAN]]), voting).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(10))
def test_the_age_is_the_exact_percentile_of_the_latest_losses(seed):
    generator = np.random.default_rng(seed)
    concepts = np.repeat(np.arange(3), [5, 40, 1000])
    pairs = LabelPairs(np.arange(len(concepts)), *[concepts] * 5)
    queues = LossQueues.create_empty(TrainingData(len(pairs), 3, pairs, {}, 0), 64, 30, DistributedContext())
    histories = [[], [], []]
    for _ in range(12):
        concept = generator.integers(3, size=30)
        loss = generator.exponential(size=30).astype("f4")
        keep = generator.random()
        queues.push_losses(torch.from_numpy(concept), torch.from_numpy(loss))
        for index, history in enumerate(histories):
            history += loss[concept == index].tolist()
        exact = [
            np.percentile(history[-length:], 100 * keep) for history, length in zip(histories, (5, 40, 64), strict=True)
        ]
        np.testing.assert_allclose(queues.compute_ages(np.arange(3), keep), exact, rtol=1e-5)


@pytest.mark.parametrize("hidden", [0, 7])
def test_head_gradients_match_autograd(hidden):
    torch.manual_seed(0)
    head = Head(5, hidden, torch.full((3,), 0.2), torch.Generator())
    x = torch.randn(9, 5)
    head.parameters[0].normal_()
    labels = (torch.rand(3, 9) < 0.3).float()
    weights = torch.rand(3, 9)
    head.set_gradients(
        x, head.compute_features(x), weights * (head.compute_logits(head.compute_features(x)).sigmoid() - labels), 1.0
    )
    cloned_parameters = [parameter.clone().requires_grad_() for parameter in head.parameters]
    inner = torch.nn.functional.linear(x, *cloned_parameters[2:]).relu() if hidden else x
    equations.compute_weighted_loss(
        weights, torch.nn.functional.linear(inner, *cloned_parameters[:2]).T, labels
    ).backward()
    for actual, expected in zip(head.parameters, cloned_parameters, strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)


@pytest.mark.parametrize("seed", range(2))
def test_max_voting_recalls_hard_examples_that_the_concatenated_head_loses(seed):
    corpus = corpora.generate_corpus(seed, hard=0.3, signal=1.2)
    pairs = corpus.data.pairs
    hard = corpus.ground_truth[pairs.row_id, pairs.concept] & corpus.is_hard[pairs.row_id]
    single_head_recall, voting_recall = (
        corpus.fit(method=m, recipe="paper", hidden=0).selection.is_kept[hard].mean() for m in ("online-well", "mmco")
    )
    assert voting_recall > single_head_recall + 0.2


@pytest.mark.parametrize("method", SELECTION_RULES)
def test_every_method_learns_and_keeps_the_expected_fraction(method):
    corpus = corpora.generate_corpus(0, signal=1.2)
    result = corpus.fit(method=method, recipe="paper", hidden=32)
    assert corpus.compute_map(result) > 0.9
    assert result.selection.is_kept.mean() == pytest.approx(1 if method in ("batch", "hnm", "spl") else 0.6, abs=0.08)


def test_online_well_is_as_good_as_well():
    corpus = corpora.generate_corpus(1)
    assert corpus.compute_map(corpus.fit(method="online-well", recipe="paper")) == pytest.approx(
        corpus.compute_map(corpus.fit(method="well")), abs=0.01
    )
