"""From a Graph to a Program. It needs a target, not a device."""
