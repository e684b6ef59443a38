"""Users' data, and the runs that train on it."""
