"""Steps 2, 3 and 5 of the learner: the weighted vote, its calibration, and the label probabilities that it implies."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import scipy.special
import torch

from pipeline.training import ridge
from pipeline.training.checkpointing import PassRunner
from pipeline.training.cotraining import voters
from pipeline.training.cotraining.annotations import AnnotationCheck
from pipeline.training.cotraining.calibration import (
    CalibratedScorer,
    CalibrationEvidence,
    HeldOutScorer,
    calibrate_scores,
)
from pipeline.training.cotraining.competition import Competition, find_exclusions
from pipeline.training.cotraining.label_probabilities import LabelModel, TitleVote, merge_soft_labels
from pipeline.training.cotraining.voters import Voter
from pipeline.training.cotraining.zero_shot import ZeroShotPrior, build_name_heads
from pipeline.training.data import LabelPairs, Selection, VideoBlock
from pipeline.training.loader import FOLD_COUNT, DataLoader
from pipeline.training.settings import CONCAT, TEXT, ZERO_SHOT_VOTER, TrainSettings

_MAX_OVERLAP_SCORES = 4_000_000
_TWO_VIEW_QUALITY = 0.6  # the minimum quality of labels that two encoders have voted on
_MIN_NAME_RELIABILITY = 0.25  # for its zero-shot probabilities to decide which concepts overlap


@dataclass(frozen=True)
class Vote:
    voters: list[Voter]
    scores: np.ndarray  # (voters, pairs)
    mean_scores: np.ndarray  # (voters, concepts), which `scores` are relative to
    weights: np.ndarray  # (voters, concepts)
    is_learned: np.ndarray  # (concepts,)
    independent: CalibratedScorer  # of the voters' standardized sum
    calibrated: CalibratedScorer  # after competition; `independent` if there is none
    text_heads: ridge.FoldHeads | None

    @property
    def is_zero_shot(self) -> np.ndarray:
        return np.array([voter.is_zero_shot for voter in self.voters])


@dataclass(frozen=True)
class RoundRunner:
    loader: DataLoader
    sample: VideoBlock
    gram: torch.Tensor
    settings: TrainSettings
    passes: PassRunner
    name_voters: list[Voter]
    prior: ZeroShotPrior | None
    annotation_check: AnnotationCheck

    @property
    def second_view_coverage(self) -> float:
        """The videos that the second encoder that reads text covers, as a fraction of those that the first does."""
        weights = sorted((voter.prior_weight for voter in self.name_voters), reverse=True)
        return weights[1] / weights[0] if len(weights) > 1 else 0.0

    def _calibrate_scorer(self, step: str, scorer: HeldOutScorer, evidence: CalibrationEvidence) -> CalibratedScorer:
        state = self.passes.run_once(step, calibrate_scores, self.loader, scorer, evidence)
        return CalibratedScorer.from_state(scorer, state)

    def _to_competitor_logits(self, heads: ridge.FoldHeads, prevalence: torch.Tensor) -> ridge.FoldHeads:
        """Even an absent concept has high standardized scores, so each competes only as far as it is present."""
        positive_counts = prevalence * self.loader.data.represented_video_count
        log_presence = 3 * (positive_counts / (positive_counts + 1)).log()
        logit_scale = self.settings.hyperparameters.competition_logit_scale
        return heads.rescale_scores(torch.full_like(log_presence, logit_scale), log_presence)

    def _apply_competition(
        self, step: str, independent: CalibratedScorer, competition: Competition | None, evidence: CalibrationEvidence
    ) -> CalibratedScorer:
        if not competition:
            return independent
        heads = self._to_competitor_logits(independent.scorer.heads, independent.prevalence)
        return self._calibrate_scorer(f"{step} competition", HeldOutScorer(heads, competition), evidence)

    def _find_exclusions(self, independent: CalibratedScorer, uses_prior: np.ndarray) -> dict[str, np.ndarray]:
        data = self.loader.data
        batches = list(
            self.loader.iterate_dense_sample(self.sample[: max(_MAX_OVERLAP_SCORES // data.concept_count, 256)])
        )
        scores = torch.cat([independent.compute_logits(fold, batch) for fold, batch in batches], dim=1).cpu()
        logits = scores
        categories = np.empty(0, int)
        if self.prior:
            prior_logits = torch.cat([self.prior.compute_logits(batch) for _, batch in batches], dim=1).cpu()
            logits = torch.where(torch.from_numpy(uses_prior)[:, None], prior_logits, scores)
            categories = self.prior.categories.cpu().numpy()
        threshold = self.settings.hyperparameters.overlap_threshold
        return find_exclusions(data, scores, logits.sigmoid().nan_to_num(), categories, threshold)

    def _find_competition(self, independent: CalibratedScorer, uses_prior: np.ndarray) -> Competition | None:
        """Groups declare exclusions. Others are inferred only from names: noisy matches cannot show overlap."""
        groups = self.loader.data.concept_groups
        has_groups = groups is not None and (groups >= 0).any()
        if "competition" in self.settings.without or not (self.prior or has_groups):
            return None
        context = self.loader.context
        arguments = (self._find_exclusions, independent, uses_prior)
        exclusions = self.passes.run_once("exclusions", context.broadcast_from_rank_zero, *arguments)
        excludes = exclusions["declared"] | (exclusions["inferred"] & bool(self.prior))
        if not excludes.any():
            return None
        hyperparameters = self.settings.hyperparameters
        # The more segments a video has, the likelier it is that any one of them shows no concept.
        background_score = hyperparameters.background_score + np.log(self.sample.segment_count / len(self.sample))
        background_logit = float(hyperparameters.competition_logit_scale * background_score)
        return Competition(
            context.to_device(exclusions["competitors"]), context.to_device(excludes).float(), background_logit
        )

    def _collect_evidence(self, name_reliability: np.ndarray) -> CalibrationEvidence:
        data = self.loader.data
        hyperparameters = self.settings.hyperparameters
        # Annotations that are a concept's only evidence, and all positive, do not determine a threshold.
        has_negatives = data.sum_by_concept(data.pairs.annotation < 0) > 0
        is_informative = has_negatives | ~self.annotation_check.is_promoted | (name_reliability > 0)
        prior_weight = hyperparameters.zero_shot_weight * name_reliability
        return CalibrationEvidence(self.prior, prior_weight, hyperparameters.annotation_weight * is_informative)

    def compute_vote(
        self, step: str, heads: dict[str, ridge.FoldHeads], labels: LabelPairs, previous: Vote | None
    ) -> Vote:
        """Weight the voters by their reliability and calibrate their sum. `heads` were fitted to `labels`."""
        data = self.loader.data
        all_voters = [*voters.create_head_voters(heads, self.settings.hyperparameters.head_weight), *self.name_voters]
        mean_scores = voters.compute_mean_scores(self.loader, self.sample, all_voters)
        scores = self.passes.run_once(f"{step} votes", voters.score_voters, self.loader, all_voters, mean_scores)
        is_zero_shot = np.array([voter.is_zero_shot for voter in all_voters])
        is_learned = voters.find_learned_concepts(data, labels, scores[0])
        reliability = voters.estimate_reliability(data, scores)
        if self.prior:
            trusts_name = self.annotation_check.trusts_name
            reliability[is_zero_shot] *= trusts_name
            quality = voters.estimate_label_quality(data, labels)
            if previous and previous.calibrated.scorer.competition:
                quality = np.maximum(quality, _TWO_VIEW_QUALITY * self.second_view_coverage)
            reliability[~is_zero_shot] *= np.where(trusts_name, is_learned * quality, 1)
        elif previous:
            is_learned = previous.is_learned  # only the first round's heads are independent of the held-out matches
        weights = reliability * np.array([voter.prior_weight for voter in all_voters])[:, None]
        name_reliability = reliability[is_zero_shot].max(0, initial=0)
        evidence = self._collect_evidence(name_reliability)
        combined = voters.combine_voters(self.loader, self.gram, all_voters, weights)
        independent = self._calibrate_scorer(f"{step} calibration", HeldOutScorer(combined), evidence)
        if previous:
            competition = previous.calibrated.scorer.competition
        else:
            competition = self._find_competition(independent, name_reliability > _MIN_NAME_RELIABILITY)
        calibrated = self._apply_competition(step, independent, competition, evidence)
        return Vote(all_voters, scores, mean_scores, weights, is_learned, independent, calibrated, heads.get(TEXT))

    def create_label_model(self, vote: Vote) -> LabelModel:
        title_heads = [vote.text_heads] if vote.text_heads else []
        if vote.text_heads and TEXT in self.loader.data.prompts:
            trusts_name = self.loader.context.to_device(self.annotation_check.trusts_name.astype(np.float32))
            meaning = build_name_heads(self.loader, self.gram, TEXT)
            title_heads.append(meaning.rescale_scores(trusts_name, torch.zeros_like(trusts_name)))
        # A head's own predictions add no information, and would leak the matches of a held-out fold to the next heads.
        content_weight = vote.weights[vote.is_zero_shot].sum(0) / vote.weights.sum(0).clip(1e-9)
        return LabelModel(
            self.loader, vote.calibrated, title_heads, content_weight.astype(np.float32), self.second_view_coverage
        )

    def recovers_positives(self, vote: Vote) -> bool:
        """Return whether unmatched pairs can become positives, which requires evidence from a name or a title."""
        return bool(self.name_voters or vote.text_heads) and "refinement" not in self.settings.without

    def describe_selection(self, vote: Vote, easy_heads: ridge.FoldHeads) -> Selection:
        """Return the selection of the labeled pairs under `vote`. Its `score` is their probability."""
        loader = self.loader
        pairs = loader.data.pairs
        without = self.settings.without
        probabilities = self.create_label_model(vote).estimate_pair_probabilities("confidence" not in without)
        scores = {
            voter.name: row for voter, row in zip(vote.voters, vote.scores, strict=True) if not voter.is_zero_shot
        }
        if self.name_voters:
            scores[ZERO_SHOT_VOTER] = np.fmax.reduce(vote.scores[vote.is_zero_shot])
        heads = [easy_heads, vote.text_heads] if vote.text_heads else [easy_heads]
        easiness, *text_scores = self.passes.run_once("easiness", ridge.score_pairs, loader, heads)
        if text_scores:
            scores[TEXT] = text_scores[0]
        match_logits = vote.independent.get_match_logits()[pairs.concept]
        votes = {
            name: scipy.special.expit(vote.independent.to_pair_logits(row, pairs.concept) + match_logits)
            for name, row in scores.items()
        }
        weight = pairs.apply_annotations(np.ones(len(pairs)) if "selection" in without else probabilities)
        history = (1 + 2 * (weight >= 0.5)).astype(np.uint8)
        return Selection(weight, history, 2, probabilities, np.nan_to_num(easiness), votes)

    def fit_title_vote(self, vote: Vote) -> TitleVote | None:
        if not (vote.text_heads and self.recovers_positives(vote)):
            return None
        return self.loader.context.broadcast_from_rank_zero(self.create_label_model(vote).fit_title_voters, self.sample)

    def estimate_label_probabilities(
        self, step: str, vote: Vote, title_vote: TitleVote | None, pair_probabilities: np.ndarray
    ) -> LabelPairs:
        """Return the soft labels to fit the next heads to: the labeled pairs, and the positives that are recovered."""
        recovered = None
        if self.recovers_positives(vote):
            model = self.create_label_model(vote)
            recovered = self.passes.run_once(f"{step} recovery", model.recover_positives, title_vote)
        pairs = self.loader.data.pairs
        # A head at chance level would only amplify its own noise by reweighting the matches.
        is_reweighted = (vote.is_learned[pairs.concept] | bool(self.prior)) & ("selection" not in self.settings.without)
        return merge_soft_labels(pairs, np.where(is_reweighted, pair_probabilities, np.float32(1)), recovered)

    def combine_names(self) -> ridge.FoldHeads:
        weights = np.array([np.full(self.loader.data.concept_count, voter.prior_weight) for voter in self.name_voters])
        return voters.combine_voters(self.loader, self.gram, self.name_voters, weights)

    def calibrate_zero_shot(self, competition: Competition | None) -> CalibratedScorer:
        """Return the classifier of the names alone, which is calibrated without titles and annotations."""
        data = self.loader.data
        unlabeled = dataclasses.replace(self, loader=self.loader.replace_pairs(data.pairs[np.empty(0, int)]))
        evidence = CalibrationEvidence(self.prior, np.ones(data.concept_count))
        independent = unlabeled._calibrate_scorer(
            "zero-shot calibration", HeldOutScorer(self.combine_names()), evidence
        )
        return unlabeled._apply_competition("zero-shot", independent, competition, evidence)

    def replace_voters(
        self, calibrated: CalibratedScorer, head_voters: list[Voter], weights: np.ndarray, prevalence: torch.Tensor
    ) -> CalibratedScorer:
        """Return the same calibration of another vote. `prevalence` is that of the vote before competition."""
        heads = voters.combine_voters(self.loader, self.gram, [*head_voters, *self.name_voters], weights)
        competition = calibrated.scorer.competition
        scorer = HeldOutScorer(self._to_competitor_logits(heads, prevalence) if competition else heads, competition)
        return dataclasses.replace(calibrated, scorer=scorer)

    def replace_heads(self, vote: Vote, weight: torch.Tensor) -> CalibratedScorer:
        """Return the calibrated vote with all its heads replaced by one of (concepts, feature_dim) `weight`."""
        head = ridge.standardize_heads(self.gram, self.loader.columns[CONCAT], weight.repeat(FOLD_COUNT + 1, 1, 1))
        weights = np.vstack([vote.weights[~vote.is_zero_shot].sum(0), vote.weights[vote.is_zero_shot]])
        return self.replace_voters(vote.calibrated, [Voter(CONCAT, head, 1.0)], weights, vote.independent.prevalence)
