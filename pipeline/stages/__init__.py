"""One public stage per file. The folders hold what several stages share."""
