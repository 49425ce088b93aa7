"""The learners, which operate on tensors, and do not access files or Ray."""
