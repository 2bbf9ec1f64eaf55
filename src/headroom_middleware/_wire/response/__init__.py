"""Reading a response as it passes."""
