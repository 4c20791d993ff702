"""From paths to documents: which files a source holds, and how each format is read."""
