"""What every layer needs: errors, limits, seeds, text, and samples with their addresses."""
