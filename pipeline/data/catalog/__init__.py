"""The catalog of a job's videos, with their identity, metadata and row ids, and the artifacts aligned with it."""
