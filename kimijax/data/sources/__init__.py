"""Sources of data: which files a path names, and the documents and records in them."""
