"""Suggestions of concepts to learn, mined from the titles and tags of a corpus."""
