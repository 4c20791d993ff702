"""The helpers that the three ops share."""
