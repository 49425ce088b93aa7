"""Read access to the stored features, as training batches, samples and scores."""
