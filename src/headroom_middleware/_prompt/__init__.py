"""A request body as the provider's cache sees it, whatever its wire format."""
