"""Phrases as text: normalizing, spelling, the alphabet and METEOR. Knows nothing of images."""

from dbnet_mm.text.meteor_score import meteor
from dbnet_mm.text.normalize import normalize_phrase

__all__ = ["meteor", "normalize_phrase"]
