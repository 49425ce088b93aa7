"""Search queries, and the approximate nearest-neighbor index that answers them on a large corpus."""
