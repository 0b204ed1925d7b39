"""`make test-long` runs every case of the tests that `make test` only samples."""

import os

LONG = os.environ.get("LONG_TESTS") == "1"
