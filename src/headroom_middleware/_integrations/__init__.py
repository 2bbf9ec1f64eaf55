"""Ways in that take no code of the gateway's own."""
