"""Scoring a model: perplexity, evaluation sets, long context and lm-evaluation-harness."""
