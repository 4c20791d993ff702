"""Files, buckets and the Hub: atomic writes, locks, checksums, text decoding and eviction."""
