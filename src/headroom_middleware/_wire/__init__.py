"""Bytes to the common prompt model and back, whatever the wire format."""
