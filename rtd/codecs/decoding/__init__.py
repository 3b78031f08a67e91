"""Reading rows: request bodies within a limit, and text of any length a part at a time.

Each format has one reader: `delimited` for CSV and TSV, `documents` for JSON, `ipc` for Arrow, and `parquet`.
`bodies.decode` chooses among them for a request, and `rtd.cli.loading.inputs` does so for a file. A reader of text
gives `Part`s, whose values are still as they were written. A `Caster` gives those the types of a table, and an
`Inference` finds types for a table that does not exist yet. An `Evolution` finds the columns and the wider types
that an existing table lacks.
"""

from rtd.codecs.decoding.bodies import decode, decode_in_place
from rtd.codecs.decoding.evolution import Evolution
from rtd.codecs.decoding.inference import Inference
from rtd.codecs.decoding.options import QUERY_NAMES, ReadOptions
from rtd.codecs.decoding.parts import Caster, Part

__all__ = ["QUERY_NAMES", "Caster", "Evolution", "Inference", "Part", "ReadOptions", "decode", "decode_in_place"]
