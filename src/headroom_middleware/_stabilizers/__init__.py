"""The edits that make equal prompts equal bytes."""
