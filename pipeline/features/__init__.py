"""Feature extraction from videos."""
