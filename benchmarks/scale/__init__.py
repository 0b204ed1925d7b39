"""What a large job costs one reader."""
