"""The steps of a request, each a function from values to values."""
