"""The former home of what is now in `scalars`."""

from rtd.codecs.casting.scalars import check_limits

__all__ = ["check_limits"]
