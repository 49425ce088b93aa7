"""The solvers against SciPy's general one, on the primal problems."""

import numpy as np
import pytest
import scipy.optimize

from pipeline.models.kernel import LocalizedSvm, compute_kernel, compute_squared_distances
from pipeline.training.adaptation import methods, svm
from pipeline.training.adaptation.boosted_crf import fit_fusion
from pipeline.training.adaptation.settings import AdaptSettings


def solve_primal(gram, costs, prior=0.0, bias=True):
    """Return the scores under min ½‖w‖² + Σ |cost| slack, with y (prior + w·φ + b) ≥ 1 - slack."""
    values, vectors = np.linalg.eigh(gram)
    phi = vectors * values.clip(0) ** 0.5
    count = len(costs)
    design_matrix = np.column_stack([phi, np.full(count, float(bias))])
    linear = np.r_[np.zeros(count + 1), np.abs(costs)]
    square = np.r_[np.ones(count), np.zeros(count + 1)]
    margins = scipy.optimize.LinearConstraint(
        np.hstack([np.sign(costs)[:, None] * design_matrix, np.eye(count)]), 1 - np.sign(costs) * prior
    )
    result = scipy.optimize.minimize(
        lambda z: (z @ (square * z) / 2 + linear @ z, square * z + linear),
        np.zeros(2 * count + 1),
        jac=True,
        bounds=[(None, None)] * (count + 1) + [(0, None)] * count,
        constraints=margins,
        method="SLSQP",
        options={"maxiter": 1000, "ftol": 1e-12},
    )
    return prior + design_matrix @ result.x[: count + 1]


def create_problem(seed, **settings):
    generator = np.random.default_rng(seed)
    y = np.resize([1.0, -1.0, -1.0], 36)
    x = generator.standard_normal((36, 3)) + 0.7 * y[:, None] + 0.5 * (np.arange(36) >= 24)[:, None]
    return methods.Domains.from_features(x[:24], x[24:], AdaptSettings(source="", **settings)), y


def compute_scores(domains, y, method):
    coefficients, bias = methods.METHODS[method](domains, y, lambda: methods.fit_source_svm(domains, y))
    return compute_kernel(domains.x, domains.x, domains.gamma) @ coefficients + bias


@pytest.mark.parametrize("kind", ["rbf", "linear"])
@pytest.mark.parametrize("seed", range(3))
def test_each_method_solves_its_quadratic_program(seed, kind):
    domains, y = create_problem(seed, kernel=kind)
    gram = compute_kernel(domains.x, domains.x, domains.gamma)
    target = domains.in_target
    costs = 10 * y
    support = methods.fit_source_svm(domains, y)[0] != 0
    source = solve_primal(gram, costs * ~target + 1e-12 * y)
    sigma = np.exp(-domains.beta * compute_squared_distances(domains.x, domains.x[target])).mean(1)
    expected = {
        "source": source,
        "target": solve_primal(gram, costs * target + 1e-12 * y),
        "combined": solve_primal(gram, costs),
        "replication": solve_primal(gram * (1 + (target[:, None] == target)), costs),
        "asvm": solve_primal(gram, costs * target + 1e-12 * y, source, bias=False),
        "cdsvm": solve_primal(gram, costs * np.where(target, 1, sigma * support + 1e-12)),
    }
    for method, expected_scores in expected.items():
        np.testing.assert_allclose(
            compute_scores(domains, y, method)[target], expected_scores[target], atol=0.03, err_msg=method
        )


def test_the_localized_svm_solves_one_program_per_video():
    domains, y = create_problem(0)
    model = LocalizedSvm(domains.x, 10 * y[None], np.array(domains.gamma), np.array(domains.beta))
    for row in (3, 30):
        similarity = np.exp(-domains.beta * compute_squared_distances(domains.x[[row]], domains.x))[0]
        expected = solve_primal(compute_kernel(domains.x, domains.x, domains.gamma), 10 * y * similarity)[row]
        assert model.compute_logits(domains.x[[row]])[0, 0] / 2 == pytest.approx(expected, abs=0.02)


def test_cdsvm_reduces_to_the_combined_and_target_svms():
    domains, y = create_problem(1, beta=0)
    used = (methods.fit_source_svm(domains, y)[0] != 0) | domains.in_target
    np.testing.assert_allclose(
        compute_scores(domains, y, "cdsvm"), compute_scores(domains, y * used, "combined"), atol=1e-6
    )
    domains, y = create_problem(1, beta=1e6)
    np.testing.assert_allclose(compute_scores(domains, y, "cdsvm"), compute_scores(domains, y, "target"), atol=1e-6)


def test_the_working_set_reaches_the_exact_solution(monkeypatch):
    generator = np.random.default_rng(0)
    y = np.resize([1.0, -1.0, -1.0], 600)
    x = generator.standard_normal((600, 5)) + 0.6 * y[:, None]
    monkeypatch.setattr(svm, "_WORKING_SET_STEP", 20)
    (coefficients, bias) = svm.fit_svm(x, y, 0.2)
    (exact_coefficients, exact_bias) = svm.solve_dual(gram := compute_kernel(x, x, 0.2), y)
    np.testing.assert_allclose(gram @ coefficients + bias, gram @ exact_coefficients + exact_bias, atol=0.02)


def test_the_published_rule_selects_the_method():
    cases = [(30, 0, False), (1, 1000, False), (5, 10, True), (5, 10, False), (15, 10, False)]
    chosen = [methods.select_method(*case, AdaptSettings(source="")) for case in cases]
    assert chosen == ["replication", "replication", "cdsvm", "target", "cdsvm"]


def test_fusion_helps_a_weak_concept_from_a_related_one():
    from sklearn.metrics import average_precision_score

    generator = np.random.default_rng(0)
    ground_truth = generator.random((4000, 4)) < 0.15
    ground_truth[:, 1] = ground_truth[:, 0] & (generator.random(4000) < 0.8)
    logits = (ground_truth * [5, 1, 3, 3] + generator.standard_normal(ground_truth.shape) - 2.5).astype("f4")
    fusion = fit_fusion(logits[:2000], ground_truth[:2000].astype("f4"), ground_truth[:2000], np.arange(2000))
    before, after = (
        average_precision_score(ground_truth[2000:], z, average=None)
        for z in (logits[2000:], fusion.compute_logits(logits[2000:]))
    )
    assert after[1] > before[1] + 0.2 and (after > before - 0.005).all()
