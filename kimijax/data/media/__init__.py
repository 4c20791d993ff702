"""Images, video and PDF pages: from files to rows that mix with those of text."""
