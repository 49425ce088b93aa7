"""Shapley values that divide a video's score between its modalities and the concepts' names.

A linear classifier's weight is the sum of a part from the names and a part that is learned from the labels. The
players are the names, and the learned part of each modality. An absent player's input is the training mean, which is
also what a missing modality is scored as. The rest of the model, such as competition and pooling, is evaluated as is.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.models.linear import LinearClassifier
from pipeline.models.model import Branch, Model, compute_probabilities
from pipeline.models.timeline import Features, Timeline

_MAX_EXACT_PLAYERS = 6  # exact values take 2 ** players evaluations
_SAMPLED_ORDER_COUNT = 16  # for more players; each order is also used in reverse
_NAMES = None  # the player that is not a modality

type _Player = str | None
type _Coalition = frozenset[_Player]


@dataclass(frozen=True)
class Attribution:
    """The terms of a score. They sum to it."""

    baseline: float  # the score of the mean training video
    modalities: dict[str, float]
    name: float


def compute_shapley_values[Player](
    players: Sequence[Player], evaluate: Callable[[frozenset[Player]], float]
) -> dict[Player, float]:
    """Return each player's mean marginal value over the orders of `players`: all orders, or a fixed sample of them.

    In both cases the values sum to the value of all players minus that of none.
    """
    if len(players) <= _MAX_EXACT_PLAYERS:
        orders = list(itertools.permutations(players))
    else:
        random = np.random.default_rng(0)
        permutations = [random.permutation(len(players)) for _ in range(_SAMPLED_ORDER_COUNT)]
        orders = [tuple(players[index] for index in indices[::step]) for indices in permutations for step in (1, -1)]
    totals = dict.fromkeys(players, 0.0)
    for order in orders:
        for index, player in enumerate(order):
            totals[player] += evaluate(frozenset(order[: index + 1])) - evaluate(frozenset(order[:index]))
    return {player: total / len(orders) for player, total in totals.items()}


def _create_branch_scorer(branch: Branch, features: Features) -> Callable[[_Coalition], np.ndarray]:
    """Return a function from a coalition to the branch's (rows, concepts) log-odds."""
    classifier = branch.classifier
    x = branch.normalizer(features)
    columns = branch.normalizer.columns
    if not isinstance(classifier, LinearClassifier):
        column_modalities = np.repeat(list(columns), list(branch.normalizer.feature_dims.values()))
        return lambda coalition: classifier.compute_logits(
            x * np.isin(column_modalities, [name for name in columns if name in coalition])
        )
    terms: dict[_Player, np.ndarray] = {
        name: x[:, part] @ classifier.weight[:, part].T for name, part in columns.items()
    }
    if branch.name_weight is not None:
        name_terms = {name: x[:, part] @ branch.name_weight[:, part].T for name, part in columns.items()}
        terms = {name: terms[name] - name_term for name, name_term in name_terms.items()}
        terms[_NAMES] = np.sum(list(name_terms.values()), axis=0)
    bias = np.tile(classifier.bias, (len(x), 1))
    return lambda coalition: classifier.convert_scores(
        sum((term for player, term in terms.items() if player in coalition), bias)
    )


def _create_video_scorer(model: Model, timeline: Timeline, concept: int) -> Callable[[_Coalition], float]:
    """Return a function from a coalition to the pooled log-odds of the one video in `timeline`."""
    if model.linear_classifier:
        branch = model.branches[0].select_concepts(np.array([concept]), np.ones(1, np.float32), np.arange(1))
        model = dataclasses.replace(model, concepts=[model.concepts[concept]], branches=(branch,))
        concept = 0
    rows = timeline.means  # the video's mean, followed by its segments if they affect the score
    if timeline.is_segmented and model.pooling.compute_segment_weights(timeline).any():
        rows = {name: np.vstack([means, timeline.features[name]]) for name, means in rows.items()}
    branch_scorers = [_create_branch_scorer(branch, rows) for branch in model.branches]

    def score_coalition(coalition: _Coalition) -> float:
        logits = model.combine_branches([scorer(coalition) for scorer in branch_scorers])[:, [concept]]
        scored = Timeline(timeline.counts, timeline.times, {"logits": logits[:1]}, {"logits": logits[1:]})
        return model.pooling.score_videos(scored, operator.itemgetter("logits")).item()

    return score_coalition


def attribute_score(model: Model, timeline: Timeline, concept: int, logit: float) -> tuple[Attribution, Attribution]:
    """Return the attribution of one video's probability of `concept`, and that of its log-odds.

    `logit` is the result of `model.score_videos`. The terms sum to it exactly, despite a different order of rounding.
    """
    players: list[_Player] = [name for name in model.feature_dims if timeline.means[name].any()]
    if any(branch.name_weight is not None for branch in model.branches):
        players.append(_NAMES)
    score_coalition = _create_video_scorer(model, timeline, concept)

    @functools.cache
    def compute_logit(coalition: _Coalition) -> float:
        return logit if len(coalition) == len(players) else score_coalition(coalition)

    @functools.cache
    def compute_probability(coalition: _Coalition) -> float:
        return compute_probabilities(np.array(compute_logit(coalition))).item()

    def build_attribution(evaluate: Callable[[_Coalition], float]) -> Attribution:
        values = compute_shapley_values(players, evaluate)
        modalities = {name: values.get(name, 0.0) for name in model.feature_dims}
        return Attribution(evaluate(frozenset()), modalities, values.get(_NAMES, 0.0))

    return build_attribution(compute_probability), build_attribution(compute_logit)
