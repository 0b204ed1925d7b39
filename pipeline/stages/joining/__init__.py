"""Adding the columns of a table to samples, by their keys."""
