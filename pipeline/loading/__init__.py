"""The Loader and its checkpoints."""
