"""Data makers and loopback servers, shared by the tests and the benchmarks."""
