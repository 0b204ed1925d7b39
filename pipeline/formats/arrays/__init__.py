"""Files of arrays, such as cached latents. None of them can run code or claim memory."""
