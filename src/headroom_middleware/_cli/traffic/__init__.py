"""Logs as users have them: a file becomes documents, and a document a record."""

from .documents import Document, read_documents
from .wrappers import find_record

__all__ = ["Document", "find_record", "read_documents"]
