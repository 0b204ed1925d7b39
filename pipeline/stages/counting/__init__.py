"""The number of samples in a dataset, from what is noted of it or else by reading."""
