"""What is noticed about a request. Nothing here edits one."""
