"""The learner's sequence: score the voters, estimate label probabilities, fit heads, repeat, and calibrate."""

import dataclasses
from typing import Any

import numpy as np

from pipeline.models.pooling import Pooling
from pipeline.training import ridge
from pipeline.training.checkpointing import PassRunner
from pipeline.training.cotraining import online
from pipeline.training.cotraining.annotations import apply_annotations
from pipeline.training.cotraining.heads import HeadFitter, convert_matches
from pipeline.training.cotraining.rounds import RoundRunner, Vote
from pipeline.training.cotraining.update import FrozenState
from pipeline.training.cotraining.voters import create_name_voters
from pipeline.training.cotraining.zero_shot import ZeroShotPrior
from pipeline.training.data import LabelPairs, TrainingResult, VideoBlock
from pipeline.training.loader import DataLoader
from pipeline.training.settings import CONCAT, ZERO_SHOT_VOTER, TrainSettings

_ATTENTION_ROUNDS = 3
_PASSES_PER_ROUND = 5


def estimate_pass_count(settings: TrainSettings) -> int:
    epoch_count = 0 if settings.method == "auto" else settings.epochs or online.DEFAULT_EPOCHS
    return _PASSES_PER_ROUND * (settings.hyperparameters.rounds + 1) + epoch_count


def _locate_matches(runner: RoundRunner, fitter: HeadFitter, matches: LabelPairs) -> ridge.FoldHeads | None:
    """Return heads that assign matches to segments: the names, or else heads that are refitted iteratively."""
    if not runner.sample.segments:
        return None
    if runner.name_voters:
        return runner.combine_names()
    attention = None
    for index in range(_ATTENTION_ROUNDS):
        attention = fitter.fit_content_head(f"attention {index}", matches, attention)
    return attention


def _describe_vote(vote: Vote) -> dict[str, Any]:
    fractions = vote.weights / vote.weights.sum(0).clip(1e-9)
    names = [f"{ZERO_SHOT_VOTER}.{voter.name}" if voter.is_zero_shot else voter.name for voter in vote.voters]
    voter_weights = dict(zip(names, fractions.mean(1).tolist(), strict=True))
    return {"competition": bool(vote.calibrated.scorer.competition), "voter_weights": voter_weights}


def fit_cotraining(
    loader: DataLoader, sample: VideoBlock, settings: TrainSettings, penalty: float, passes: PassRunner
) -> TrainingResult:
    loader = loader.reduce_dimension(sample)
    gram = passes.run_once("gram", ridge.accumulate_gram, loader).to(loader.context.device)
    name_voters = create_name_voters(loader, sample, gram)
    fitter = HeadFitter(loader, gram, settings, penalty, passes)
    annotation_check = apply_annotations(fitter, sample, name_voters)
    loader = loader.replace_pairs(annotation_check.pairs)
    prior = ZeroShotPrior.from_loader(loader, settings.hyperparameters)
    runner = RoundRunner(loader, sample, gram, settings, passes, name_voters, prior, annotation_check)

    labels = convert_matches(annotation_check.pairs)
    heads = fitter.fit_heads("round 0", labels, _locate_matches(runner, fitter, labels))
    vote = runner.compute_vote("round 0", heads, labels, previous=None)
    # Only the first round's heads can score a match: later ones learn from labels that the match has influenced.
    first_vote = vote
    easy_cross = passes.run_once("easy labels", ridge.accumulate_easy_cross, loader).to(gram.device)
    easy_heads = ridge.solve_heads(gram, easy_cross, loader.columns[CONCAT], penalty)
    selection = runner.describe_selection(first_vote, easy_heads)
    labels_change = runner.recovers_positives(vote) or sample.segments
    for index in range(1, (settings.hyperparameters.rounds if labels_change else 1) + 1):
        step = f"round {index}"
        labeling_vote = vote
        title_vote = runner.fit_title_vote(vote)
        labels = runner.estimate_label_probabilities(step, vote, title_vote, selection.score)
        cross = fitter.accumulate_cross(step, labels, vote.independent.scorer.heads)
        heads = fitter.solve_heads(cross, fitter.compute_penalty(labels))
        vote = runner.compute_vote(step, heads, labels, previous=vote)

    calibrated = vote.calibrated
    kept_fraction = float(selection.is_kept.mean()) if len(selection.score) else 0.0
    curve = [{"epoch": 0.0, "stage": 0, "kept": 1.0}, {"epoch": 1.0, "stage": 1, "kept": kept_fraction}]
    if settings.method != "auto":
        attention = vote.independent.scorer.heads
        label_penalty = fitter.compute_penalty(labels)
        solver = online.OnlineSolver(loader.replace_pairs(labels), settings, gram, label_penalty, attention)
        losses = solver.run_epochs(passes)
        calibrated = runner.replace_heads(vote, solver.weight @ solver.whitening)
        curve += [curve[1] | {"epoch": epoch, "loss": loss} for epoch, loss in enumerate(losses, 2)]
    zero_shot = runner.calibrate_zero_shot(calibrated.scorer.competition) if prior else None
    result = TrainingResult(
        normalizer=loader.content_normalizer,
        classifier=calibrated.export_classifier(loader),
        selection=selection,
        curve=curve,
        concept_stats={
            "agreement": first_vote.calibrated.agreement,
            "learned": vote.is_learned,
            "recall": calibrated.recall.cpu().numpy(),
            "false_positive_rate": calibrated.false_positive_rate.cpu().numpy(),
        },
        fitted_values={"penalty": fitter.compute_penalty(labels)} | _describe_vote(vote),
        pooling=Pooling.from_weight(0.0 if "moments" in settings.without else 1.0),
        zero_shot_classifier=zero_shot.export_classifier(loader) if zero_shot else None,
        name_weight=calibrated.export_name_weight(loader),
    )
    if settings.method != "auto" or loader.bases:
        return result
    state = FrozenState(
        result=result,
        normalizer=loader.normalizer,
        annotation_check=dataclasses.replace(annotation_check, pairs=annotation_check.pairs[np.empty(0, int)]),
        first_vote=first_vote,
        easy_heads=easy_heads,
        labeling_vote=labeling_vote,
        title_vote=title_vote,
        weights=vote.weights,
        prevalence=vote.independent.prevalence,
        # An update replaces the last heads, so heads that are already stored serve as a placeholder.
        calibrated=dataclasses.replace(calibrated, scorer=dataclasses.replace(calibrated.scorer, heads=easy_heads)),
    )
    statistics = {"gram": gram.sum(0, keepdim=True), "cross": cross.sum(0, keepdim=True)}
    return dataclasses.replace(result, update_state={"frozen": state, "statistics": statistics})
