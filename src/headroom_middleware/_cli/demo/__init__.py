"""`headroom-middleware demo`: the same traffic through a real gateway, without and with the middleware."""
