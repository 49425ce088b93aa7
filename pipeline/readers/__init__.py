"""Readers for a job's inputs: videos, precomputed features, metadata, concepts and annotations."""
