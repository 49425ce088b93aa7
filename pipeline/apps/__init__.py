"""What users call: the commands, the review app, exports and the demo."""
