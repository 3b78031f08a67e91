"""The former home of what is now in `spelling`."""

from rtd.codecs.casting.spelling import tidy

__all__ = ["tidy"]
