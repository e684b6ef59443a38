"""One product for every maker's matrix instructions, which the target describes as data."""
