"""The transports, one file for each store. `storage/schemes.py` lists them."""
