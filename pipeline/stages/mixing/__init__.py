"""Drawing from several sources by weight."""
