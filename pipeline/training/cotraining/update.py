"""Adding videos to a model, without a pass over those that it was fitted on.

The voters of the last full fit label the new videos. Their X'X and Y'X are added to the stored sums, and the heads are
solved again. The normalizer, the penalty, the voters' weights and the calibration stay as that fit chose them.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pipeline.models.linear import CompetingClassifier, LinearClassifier
from pipeline.models.normalizer import Normalizer, Scaling
from pipeline.models.pooling import Pooling
from pipeline.training import ridge
from pipeline.training.checkpointing import Callbacks, PassRunner
from pipeline.training.cotraining import voters
from pipeline.training.cotraining.annotations import AnnotationCheck
from pipeline.training.cotraining.calibration import CalibratedScorer, HeldOutScorer, score_labeled_pairs
from pipeline.training.cotraining.competition import Competition
from pipeline.training.cotraining.heads import HeadFitter
from pipeline.training.cotraining.label_probabilities import TitleVote
from pipeline.training.cotraining.rounds import RoundRunner, Vote
from pipeline.training.cotraining.zero_shot import ZeroShotPrior
from pipeline.training.data import BlockSource, LabelPairs, Selection, TrainingData, TrainingResult, VideoBlock
from pipeline.training.distributed import DistributedContext
from pipeline.training.loader import DataLoader
from pipeline.training.settings import TrainSettings


@dataclass(frozen=True)
class FrozenState:
    """The results of a full fit that updates do not change."""

    result: TrainingResult
    normalizer: Normalizer  # of every modality, text included
    annotation_check: AnnotationCheck
    first_vote: Vote  # which scores the matches
    easy_heads: ridge.FoldHeads
    labeling_vote: Vote  # whose soft labels the last heads were fitted to
    title_vote: TitleVote | None
    weights: np.ndarray  # of the last vote, as are the next two
    prevalence: torch.Tensor
    calibrated: CalibratedScorer


# The dataclasses of a `FrozenState` by their stored names. Fields are stored by position, so their order is fixed.
STATE_TYPES: dict[str, type] = {
    "FrozenState": FrozenState,
    "TrainingResult": TrainingResult,
    "Selection": Selection,
    "Normaliser": Normalizer,
    "Scaling": Scaling,
    "Pooling": Pooling,
    "Linear": LinearClassifier,
    "CompetingLinear": CompetingClassifier,
    "AnnotationVerdict": AnnotationCheck,
    "LabelPairs": LabelPairs,
    "Vote": Vote,
    "Voter": voters.Voter,
    "FoldHeads": ridge.FoldHeads,
    "CalibratedScorer": CalibratedScorer,
    "Scorer": HeldOutScorer,
    "Competition": Competition,
}


@dataclass(frozen=True)
class Increment:
    """The additions to the training data since the stored statistics were summed."""

    new_row_ids: np.ndarray  # of the videos that are not in the statistics, nor duplicates of any that are
    row_ids: np.ndarray  # of those, and of the videos that a new duplicate has given a label
    is_new_pair: np.ndarray  # (pairs,)
    selection: Selection  # of all pairs; valid for those that are not new


def _filter_source(source: BlockSource, row_ids: np.ndarray) -> BlockSource:
    def read_blocks(pass_number: int) -> Iterator[VideoBlock]:
        return filter(len, (block[np.isin(block.row_id, row_ids)] for block in source(pass_number)))

    return read_blocks


def _select_new_labels(labels: LabelPairs, data: TrainingData, increment: Increment) -> LabelPairs:
    new_pairs = data.pairs[increment.is_new_pair]
    label_keys, new_keys = (pairs.row_id * data.concept_count + pairs.concept for pairs in (labels, new_pairs))
    return labels[np.isin(label_keys, new_keys) | np.isin(labels.row_id, increment.new_row_ids)]


def _score_new_pairs(runner: RoundRunner, frozen: FrozenState, increment: Increment) -> Selection:
    """Return the selection of all pairs, in which the new ones are scored by the full fit's first vote."""
    vote = frozen.first_vote
    pair_scores = score_labeled_pairs(runner.loader, vote.calibrated.scorer)
    vote = dataclasses.replace(
        vote,
        scores=voters.score_voters(runner.loader, vote.voters, vote.mean_scores),
        calibrated=dataclasses.replace(vote.calibrated, pair_scores=pair_scores),
    )
    new = runner.describe_selection(vote, frozen.easy_heads)
    old = increment.selection
    names = ("weight", "history", "score", "easiness")
    fields = {name: np.where(increment.is_new_pair, getattr(new, name), getattr(old, name)) for name in names}
    votes = {name: np.where(increment.is_new_pair, new.votes[name], old.votes[name]) for name in new.votes}
    return dataclasses.replace(new, votes=votes, **fields)


@torch.no_grad()
def update_model(
    data: TrainingData,
    source: BlockSource,
    settings: TrainSettings,
    context: DistributedContext,
    increment: Increment,
    state: dict[str, Any],
) -> TrainingResult:
    """Return the model of all of `data`, from an `update_state` and a `source` of the videos in `increment.row_ids`."""
    frozen: FrozenState = state["frozen"]
    is_matched = data.pairs.is_matched & frozen.annotation_check.trusts_titles[data.pairs.concept]
    data = data.replace_pairs(dataclasses.replace(data.pairs, is_matched=is_matched))
    loader = DataLoader(data, source, context, frozen.normalizer, 0)
    new_videos = dataclasses.replace(loader, source=_filter_source(source, increment.new_row_ids))
    gram = state["statistics"]["gram"] + ridge.accumulate_gram(new_videos).sum(0)

    name_voters = [voter for voter in frozen.first_vote.voters if voter.is_zero_shot]
    prior = ZeroShotPrior.from_loader(loader, settings.hyperparameters)
    passes = PassRunner({}, Callbacks(), planned=1)  # an update is short, and takes no checkpoint
    no_sample = VideoBlock.create_empty(data.feature_dims)
    runner = RoundRunner(loader, no_sample, gram, settings, passes, name_voters, prior, frozen.annotation_check)
    selection = _score_new_pairs(runner, frozen, increment)
    labels = runner.estimate_label_probabilities("update", frozen.labeling_vote, frozen.title_vote, selection.score)

    penalty = frozen.result.fitted_values["penalty"]
    fitter = HeadFitter(loader, gram, settings, penalty, passes)
    attention = frozen.labeling_vote.independent.scorer.heads
    new_cross = fitter.accumulate_cross("update", _select_new_labels(labels, data, increment), attention)
    cross = state["statistics"]["cross"] + new_cross.sum(0)
    head_voters = voters.create_head_voters(fitter.solve_heads(cross, penalty), settings.hyperparameters.head_weight)
    calibrated = runner.replace_voters(frozen.calibrated, head_voters, frozen.weights, frozen.prevalence)
    modality_weights = {name: scaling.norm for name, scaling in frozen.result.normalizer.scalings.items()}
    return dataclasses.replace(
        frozen.result,
        fitted_values=frozen.result.fitted_values | {"modality_weights": modality_weights},
        classifier=calibrated.export_classifier(loader),
        name_weight=calibrated.export_name_weight(loader),
        selection=selection,
        update_state={"statistics": {"gram": gram, "cross": cross}},
    )
