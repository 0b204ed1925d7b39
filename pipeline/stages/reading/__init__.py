"""What the three readers share: a few shards open at once, taking turns."""
