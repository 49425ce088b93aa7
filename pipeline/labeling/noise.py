"""Simulated label noise, for the experiment of the paper's Figure 7."""

import numpy as np
import polars as pl


def add_false_positives(ground_truth: pl.DataFrame, row_ids: pl.Series, noise: float, seed: int) -> pl.DataFrame:
    """Return the true pairs of `row_ids`, and random false ones that are the fraction `noise` of each concept."""
    generator = np.random.default_rng(seed)
    candidates = row_ids.to_numpy()
    parts = [ground_truth.filter(pl.col("place").is_in(row_ids.implode())).select("place", "concept")]
    for concept, true_ids in parts[0].group_by("concept").agg("place").sort("concept").iter_rows():
        false_count = round(len(true_ids) * noise / (1 - noise))
        sample = generator.choice(candidates, min(false_count + len(true_ids), len(candidates)), replace=False)
        false_ids = sample[~np.isin(sample, true_ids)][:false_count]
        parts.append(pl.DataFrame({"place": false_ids}).with_columns(concept=pl.lit(concept, pl.Int32)))
    return pl.concat(parts).with_columns(confidence=pl.lit(1, pl.Float32)).sort("place", "concept")
