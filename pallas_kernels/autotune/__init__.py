"""The validation of each kernel on its device, and the cache of results and tuned tile sizes."""
