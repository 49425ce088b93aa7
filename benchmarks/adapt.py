"""CDSVM against the combined SVM for 20,000 source and 500 target videos, given the source domain's SVMs."""

import numpy as np
from sklearn.metrics import average_precision_score

from benchmarks import synthetic
from benchmarks.timing import time_call
from pipeline.models.kernel import compute_kernel
from pipeline.models.normalizer import Scaling
from pipeline.training.adaptation import methods
from pipeline.training.adaptation.settings import AdaptSettings

_CONCEPTS = (2, 10, 30, 60)


def run_benchmark(directory, size):
    source_count = int(20_000 * size)
    videos = synthetic.generate_videos(source_count + 3500, 0)
    videos.content[source_count:] += 0.3 * np.random.default_rng(0).standard_normal(videos.content.shape[1], np.float32)
    x = Scaling.fit(videos.content[:source_count])(videos.content)
    signs = -np.ones((synthetic.CONCEPT_COUNT, len(videos.content)), np.int8)
    signs[videos.true[:, 1], videos.true[:, 0]] = 1
    training_count = source_count + 500
    domains = methods.Domains.from_features(x[:source_count], x[source_count:training_count], AdaptSettings(source=""))
    all_costs = [signs[concept, :training_count].astype(float) for concept in _CONCEPTS]
    source_svms = [methods.fit_source_svm(domains, costs) for costs in all_costs]
    test_kernel = compute_kernel(x[training_count:], domains.x, domains.gamma)
    result = {}
    for name in ("combined", "cdsvm"):
        svms = []

        def fit_svms(name=name, svms=svms):
            for costs, source in zip(all_costs, source_svms, strict=True):
                svms.append(methods.METHODS[name](domains, costs, lambda source=source: source))

        result[f"{name}_s"] = time_call(fit_svms)
        scored = zip(_CONCEPTS, svms, strict=True)
        result[f"{name}_map"] = np.mean(
            [average_precision_score(signs[c, training_count:] > 0, test_kernel @ m[0]) for c, m in scored]
        )
    return {"ratio": result["combined_s"] / result["cdsvm_s"]} | result
