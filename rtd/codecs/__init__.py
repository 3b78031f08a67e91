"""Bytes, frames and Python values to Arrow and back: readers, writers, inference and casts. No I/O."""
