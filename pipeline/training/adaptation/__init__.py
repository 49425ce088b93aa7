"""Domain adaptation and concept fusion on in-memory arrays."""
