"""Networks that map frames, audio and text to feature vectors. This package imports neither Ray nor a decoder."""
