"""Judges turn the episodes of a group into rewards."""
