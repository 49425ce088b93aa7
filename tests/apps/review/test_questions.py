import numpy as np

from pipeline.apps.review import questions
from pipeline.evaluation.curves import compute_wilson_interval


def test_the_wilson_interval_has_its_tabulated_values():
    for counts, expected in {(0, 1): (0, 0.793), (4, 6): (0.300, 0.903), (30, 30): (0.886, 1)}.items():
        assert np.allclose(compute_wilson_interval(*counts), expected, atol=1e-3)


def test_questions_cover_the_unannotated_clusters():
    for seed in range(10):
        generator = np.random.default_rng(seed)
        clusters = np.repeat(np.arange(4), 25)
        pool = np.eye(16)[clusters] + 0.03 * generator.standard_normal((100, 16))
        chosen = questions._select_informative_rows(pool, np.full(100, 0.7), np.eye(16)[[0] * 10], 3)
        assert sorted(clusters[chosen]) == [1, 2, 3]
