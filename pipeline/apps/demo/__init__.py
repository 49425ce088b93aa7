"""The generated corpus of `webly demo`."""
