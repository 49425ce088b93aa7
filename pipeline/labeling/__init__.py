"""Matchers, which turn a video's text into pseudo labels."""
