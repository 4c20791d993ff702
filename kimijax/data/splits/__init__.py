"""Splitting data into training and held-out parts, with no leak between them."""
