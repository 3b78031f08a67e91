"""Sizes and durations as people and Paimon's options spell them."""

import re

from rtd.errors import InvalidInputError

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

# Paimon reads "mb" as 2**20 bytes, unlike the usual parsers of sizes, so every spelling is binary.
_BYTES = {"": 1, "b": 1, "bytes": 1} | {
    name: 1 << shift
    for prefix, shift in (("kibi", 10), ("mebi", 20), ("gibi", 30), ("tebi", 40))
    for name in (prefix[0], f"{prefix[0]}b", f"{prefix[0]}ib", f"{prefix}bytes")
}
_SECONDS = {
    name: seconds
    for names, seconds in (
        ("ns nano nanos nanosecond nanoseconds", 1e-9),
        ("\N{MICRO SIGN}s micro micros microsecond microseconds", 1e-6),
        ("ms milli millis millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min minute minutes", 60),
        ("h hour hours", 3600),
        ("d day days", 86400),
    )
    for name in names.split()
}
_QUANTITY = re.compile(r"\s*([0-9]{1,19}(?:\.[0-9]+)?)\s*([a-z\N{MICRO SIGN}]*)\s*")


def parse_size(text: str) -> int:
    """Bytes, from text such as `256MiB` or `128 mb`."""
    match = _QUANTITY.fullmatch(text.lower())
    if not match or match[2] not in _BYTES:
        raise InvalidInputError(f"{text!r} is not a size; write it like 512MiB or 2GiB")
    return int(float(match[1]) * _BYTES[match[2]])


def parse_duration(text: str) -> float:
    """Seconds, from text such as `500ms` or `1 h`."""
    match = _QUANTITY.fullmatch(text.lower())
    if not match or match[2] not in _SECONDS:
        raise InvalidInputError(f"{text!r} is not a duration; write it like 500ms, 10s, 5min, 1h or 7d")
    return float(match[1]) * _SECONDS[match[2]]


def parse_option_duration(text: str) -> float:
    """As `parse_duration`, for one of Paimon's table options. There a bare number counts milliseconds."""
    return parse_duration(f"{text} ms" if text.strip().isdecimal() else text)


def is_java_quantity(text: str) -> bool:
    """Whether Java can parse a size or a duration that rtd can. It takes no fractions, and no units such as `MiB`."""
    return "." not in text and not text.strip().lower().endswith("ib")


def format_size(size: float) -> str:
    for unit, scale in (("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if size >= scale:
            return f"{size / scale:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size:.0f} B"
