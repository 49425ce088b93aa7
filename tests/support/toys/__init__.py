"""The smallest stage, source and encoder."""
