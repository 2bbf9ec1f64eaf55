"""`headroom-middleware report`: what caching saved and what to fix next, from exported spans."""
