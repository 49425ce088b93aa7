"""Trained models: scoring and serialization. This package must not import PyTorch, so that it loads quickly."""
