"""SQL conditions: parsed once, then applied to batches and to statistics. The language is in docs/filters.md.

`syntax` reads the text into sqlglot's tree. `binding` walks that, and with `literals` and `operators` turns it into the
typed `nodes` that a `Predicate` evaluates.
"""

from rtd.filters.predicate import Predicate, is_valid_filter, parse_filter

__all__ = ["Predicate", "is_valid_filter", "parse_filter"]
