"""Feature extraction from videos: decoding, encoding and writing shards. This package does not import Ray."""
