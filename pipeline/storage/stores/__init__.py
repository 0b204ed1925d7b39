"""The transports, one for each kind of store."""
