"""First stages: a tree of lists, and passes over its leaves."""
