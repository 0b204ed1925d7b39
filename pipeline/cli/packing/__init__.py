"""What `pack` puts in each sample, from a folder or from a record list."""
