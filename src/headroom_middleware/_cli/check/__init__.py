"""`headroom-middleware check`: whether caching works at a real endpoint, judged by its own usage."""
