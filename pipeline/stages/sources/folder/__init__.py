"""Groups loose files into samples, for both `files` and `pack`. It must not import torch."""
