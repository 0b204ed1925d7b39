"""`Loader`, its workers and its collectives."""
