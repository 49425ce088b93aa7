"""The methods exactly as published."""
