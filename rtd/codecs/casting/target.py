"""The former home of what is now in `tables`."""

from rtd.codecs.casting.tables import Target, target_of

__all__ = ["Target", "target_of"]
