"""ASGI and WSGI. A shell speaks its protocol, and does what the exchange tells it."""
