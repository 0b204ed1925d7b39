"""A chain before it runs: what stages declare, how they are linked, and which reader this is."""
