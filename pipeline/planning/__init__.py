"""`dry_run`: trying a chain before a launch, and predicting its run."""
