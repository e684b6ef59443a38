"""From a proto to a Graph."""
