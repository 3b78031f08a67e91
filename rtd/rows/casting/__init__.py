"""Bring users' values to a table's types, without loss or not at all."""

from rtd.rows.casting.changes import Changes, conform, conform_keys, plain_form

__all__ = ["Changes", "conform", "conform_keys", "plain_form"]
