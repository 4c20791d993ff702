"""Policies write the replies: a model on the engine, a script or an endpoint."""
