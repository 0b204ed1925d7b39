"""The stream behind `mix`."""
