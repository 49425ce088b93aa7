"""Decoding of sampled frames and audio from media files."""
