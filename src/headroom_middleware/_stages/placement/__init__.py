"""Where cache markers go."""
