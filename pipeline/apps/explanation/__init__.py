"""Why a video has its score: the terms of the score, the best moment, and the nearest training examples."""
