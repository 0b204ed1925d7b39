"""Encoded members as tensors."""
