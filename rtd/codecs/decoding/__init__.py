"""Rows in: request bodies within a limit, and text of any length a part at a time."""

from rtd.codecs.decoding.bodies import decode, decode_in_place
from rtd.codecs.decoding.inference import Survey
from rtd.codecs.decoding.options import QUERY_NAMES, ReadOptions
from rtd.codecs.decoding.parts import Caster, Part

__all__ = ["QUERY_NAMES", "Caster", "Part", "ReadOptions", "Survey", "decode", "decode_in_place"]
