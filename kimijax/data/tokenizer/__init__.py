"""Tokenizers: bytes, trained BPE, Kimi's and any from Hugging Face."""
