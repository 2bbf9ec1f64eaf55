"""The middleware inside LiteLLM's proxy."""
