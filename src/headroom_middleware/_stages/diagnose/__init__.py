"""Say why a request missed, and what would win the loss back."""

from .advice import drift_advice
from .causes import diagnose

__all__ = ["diagnose", "drift_advice"]
