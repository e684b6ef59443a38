"""From a file to a checked proto."""
