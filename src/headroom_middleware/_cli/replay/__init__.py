"""`headroom-middleware replay`: what a log of requests would cost, without and with the middleware."""
