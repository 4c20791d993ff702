"""Files and buckets: atomic writes, locks, checksums, text decoding and the cache."""
