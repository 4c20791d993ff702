"""Fits scaling laws, and predicts from them."""
