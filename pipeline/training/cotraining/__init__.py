"""The default learner: co-training of names, titles and content, with one noise model and one calibrator."""
