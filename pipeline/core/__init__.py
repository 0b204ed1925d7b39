"""Samples and addresses, the stage contract, reader position, seeds and errors."""
