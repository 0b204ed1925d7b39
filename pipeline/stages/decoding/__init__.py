"""The stages that decode images, clips and arrays to tensors."""
