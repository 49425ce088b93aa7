"""Reading, writing and editing tables, and mapping their columns to fields."""
