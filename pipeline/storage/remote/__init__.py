"""What all remote stores share: checked ranges, retries and connections."""
