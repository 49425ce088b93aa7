"""Metrics of rankings and of example selection."""
