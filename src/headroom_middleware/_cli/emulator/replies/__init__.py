"""What the emulated provider answers, one module per wire format."""
