"""The parts of `inspect`: reading, judging, and the two ways of showing."""
