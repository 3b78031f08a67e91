"""Bring users' values to a table's types, without loss or not at all."""

from rtd.codecs.casting.tables import conform, conform_keys, plain_form

__all__ = ["conform", "conform_keys", "plain_form"]
