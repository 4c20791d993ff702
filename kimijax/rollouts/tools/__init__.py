"""Tools are the functions that a model can call."""
