"""The former home of `FlatTable`, from which `rtd.sql` imports it."""

from rtd.codecs.flatbuffers import FlatTable

__all__ = ["FlatTable"]
