"""Images, video and PDFs: their records, their decoding, and their place among text."""
