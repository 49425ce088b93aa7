"""The parts of adaptation that may run in a worker, which reads the features of both domains itself."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from pipeline.data.feature_store.sampling import VideoSubset
from pipeline.models.kernel import KernelClassifier
from pipeline.models.model import Model
from pipeline.models.normalizer import Normalizer
from pipeline.training.adaptation.settings import AdaptSettings

if TYPE_CHECKING:
    from pipeline.training.adaptation.auto import Blend
    from pipeline.training.adaptation.methods import Domains, SvmSolution

type BlendResult = tuple[Normalizer, KernelClassifier, Blend, dict[str, float]]


@dataclass(frozen=True)
class AdaptationData:
    """Samples of both domains. Concepts are indexed as in the target job."""

    settings: AdaptSettings
    source_model_directory: str
    source: VideoSubset
    target: VideoSubset
    concepts: np.ndarray  # those with positives in the target


def fit_blend(data: AdaptationData, source_columns: np.ndarray, unlabeled: VideoSubset) -> BlendResult:
    """Return the target's normalizer and classifier for `method: auto`, the blend, and each expert's mean weight."""
    from pipeline.training.adaptation import auto

    model = Model.load(data.source_model_directory)
    source = data.source.read_features()
    target_parts = [data.target.read_features(), unlabeled.read_features()]
    target = {name: np.vstack([features[name] for features in target_parts]) for name in source}
    source_normalizer = model.branches[0].normalizer.refit_scalings(source)
    target_normalizer = model.branches[0].normalizer.refit_scalings(target)
    x = np.vstack([source_normalizer(source), target_normalizer(target)])
    logits = np.where(source_columns >= 0, model.compute_logits(target)[:, source_columns], 0)
    gamma = data.settings.gamma / 2 if data.settings.kernel == "rbf" else 0.0  # the median distance is about √2
    source_labels = data.source.build_weight_matrix(data.concepts)
    blend = auto.fit_blend(x, source_labels, data.target.build_weight_matrix(data.concepts), logits, gamma)
    classifier = KernelClassifier(
        x, blend.coefficients.astype(np.float32), blend.bias.astype(np.float32), np.array(gamma)
    )
    expert_weights = dict(zip(auto.EXPERTS, blend.expert_weights.mean(axis=1).round(3).tolist(), strict=True))
    return target_normalizer, classifier, blend, expert_weights


def load_domains(data: AdaptationData) -> tuple[Domains, np.ndarray]:
    """Return both domains under the source's normalizer, and signed weights of shape (concepts, examples)."""
    from pipeline.training.adaptation.methods import Domains

    normalizer = Model.load(data.source_model_directory).branches[0].normalizer
    subsets = (data.source, data.target)
    source, target = (normalizer(subset.read_features()) for subset in subsets)
    weights = np.vstack([subset.build_weight_matrix(data.concepts, fill_value=-1) for subset in subsets]).T
    return Domains.from_features(source, target, data.settings), weights


def fit_svms(
    data: AdaptationData, cached_svms: dict[str, np.ndarray], methods: dict[int, str]
) -> tuple[dict[int, SvmSolution], dict[str, np.ndarray]]:
    """Return an SVM for each concept index in `methods`, and the source SVMs that were missing from `cached_svms`."""
    from pipeline.training.adaptation.methods import METHODS, fit_source_svm

    domains, weights = load_domains(data)
    source_count = domains.source_count
    # A cached SVM has one coefficient per source row, so its name hashes those rows in their order.
    source_digest = xxhash.xxh3_64_intdigest(domains.x[:source_count].tobytes())
    new_svms: dict[str, np.ndarray] = {}

    def solve_source(index: int) -> SvmSolution:
        name = xxhash.xxh3_64_hexdigest(weights[index, :source_count].tobytes(), seed=source_digest)
        if name not in cached_svms and name not in new_svms:
            coefficients, bias = fit_source_svm(domains, weights[index])
            new_svms[name] = np.append(coefficients[:source_count], bias)
        parameters = (cached_svms | new_svms)[name]
        return np.pad(parameters[:-1], (0, len(domains.x) - source_count)), float(parameters[-1])

    solutions = {
        index: METHODS[method](domains, weights[index], functools.partial(solve_source, index))
        for index, method in methods.items()
    }
    return solutions, new_svms
