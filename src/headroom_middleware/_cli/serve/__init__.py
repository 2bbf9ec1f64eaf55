"""`serve`: the middleware in front of a small streaming proxy."""
