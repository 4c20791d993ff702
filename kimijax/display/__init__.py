"""Numbers, tables and progress, formatted for people."""
