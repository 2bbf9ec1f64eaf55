"""`headroom-middleware explain`: where two requests diverge, and what that costs."""
