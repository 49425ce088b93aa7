"""Sources of precomputed features."""
