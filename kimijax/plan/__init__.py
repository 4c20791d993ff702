"""What a run will cost, and which mesh it should take."""
