"""Bring users' values to a table's types, without loss or not at all.

`tables` casts whole requests, a column at a time. A column goes to `arrays` if it is Arrow's, and to `objects` if it
holds Python's values. Both put lists, maps and rows together with `nesting`, and hand the values inside to `scalars`,
which leaves `numbers` and `dates` to the modules of those names.
"""

from rtd.codecs.casting.tables import conform, conform_keys, plain_form

__all__ = ["conform", "conform_keys", "plain_form"]
