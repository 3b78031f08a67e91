"""Rows out, a batch at a time, in forms that `decoding` reads back as the same rows."""

from rtd.codecs.encoding.formats import Encoder, open_encoder

__all__ = ["Encoder", "open_encoder"]
