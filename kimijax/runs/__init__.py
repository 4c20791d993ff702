"""A run as data: its config, its stages and its folder. Importing them imports no JAX."""
