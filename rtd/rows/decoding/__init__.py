"""Rows in: request bodies within a limit, and files of any size a part at a time."""

from rtd.rows.decoding.bodies import decode, decode_in_place
from rtd.rows.decoding.files import read_parts
from rtd.rows.decoding.inference import Survey
from rtd.rows.decoding.options import QUERY_NAMES, ReadOptions
from rtd.rows.decoding.parts import Caster, Part

__all__ = ["QUERY_NAMES", "Caster", "Part", "ReadOptions", "Survey", "decode", "decode_in_place", "read_parts"]
