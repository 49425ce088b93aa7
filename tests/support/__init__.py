"""Test data generators, local servers and fakes."""
