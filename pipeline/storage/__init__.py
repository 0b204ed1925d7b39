"""Lists, reads and writes files, on disk or on any store."""
