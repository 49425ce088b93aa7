"""The catalog of videos, their duplicates, and their stored features."""
