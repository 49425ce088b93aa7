"""The dataset export: the pairs of video and concept that are probably positive, and their clips."""
