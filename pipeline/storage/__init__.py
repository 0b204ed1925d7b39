"""URLs, checked range reads, read-ahead and the disk cache."""
