"""What `decode_images` checks beside decoding."""
