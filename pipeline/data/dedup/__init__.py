"""Detection of exact and near duplicates from the videos' features, without comparing all pairs."""
