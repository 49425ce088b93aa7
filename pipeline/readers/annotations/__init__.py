"""Reading and writing labels, ground truth and annotations."""
