"""Listing and identifying video files and tar shards."""
