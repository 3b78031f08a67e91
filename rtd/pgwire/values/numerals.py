"""Numbers as PostgreSQL writes them."""

import math
import struct
from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.spelling import text_bytes
from rtd.codecs.encoding.values import join
from rtd.pgwire.values.cells import (
    FEW_ROWS,
    Vector,
    data_of,
    from_offsets,
    mask_of,
    offsets_from,
    offsets_of,
    patch,
    patch_each,
    sizes_of,
    slots,
)

NEGATIVE = 0x4000
NOT_FINITE = {"NaN": 0xC000, "Infinity": 0xD000, "-Infinity": 0xF000}
"""The values of a binary numeric's sign that stand for no number."""
PLACE_VALUES = np.array([1000, 100, 10, 1], np.uint16)
"""A binary numeric has a 16-bit word for each group of four digits."""

# One long numeric would widen the matrix for all the others.
_MATRIX_WIDTH_MAX = 48
_LEAST_POWER = -10
_POWERS = np.array([float(f"1e{power}") for power in range(_LEAST_POWER, 16)])


def spell_floats(floats: pa.Array) -> pa.Array:
    """The shortest digits that read back as the same float. Arrow finds them, but has other rules for exponents."""
    texts = floats.cast(pa.string())
    is_double = floats.type.byte_width == 8
    values = slots(floats, np.float64 if is_double else np.float32)
    sizes = np.abs(values)
    is_unusual = ~((sizes < (1e10 if is_double else 1e6)) & ((sizes >= 1e-4) | (sizes == 0)))
    if not is_unusual.any():
        return texts
    texts = patch_each(texts, ~np.isfinite(values), values, _spell_not_finite)
    powers = np.searchsorted(_POWERS.astype(values.dtype), sizes, side="right") + (_LEAST_POWER - 1)
    for power in np.unique(powers[is_unusual & (powers > _LEAST_POWER) & (powers < 15)]).tolist():
        rewrite = partial(_change_notation, power=power, is_fixed=is_double and power > 0)
        texts = patch(texts, powers == power, rewrite)
    return _avoid_ties(texts, values)


def _spell_not_finite(value: float) -> str:
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def _change_notation(texts: pa.Array, power: int, is_fixed: bool) -> pa.Array:
    """Rewrite numbers whose first digit stands for this power of ten."""
    mantissas = pc.list_element(pc.split_pattern(texts, "e"), 0)
    digits = pc.ascii_trim(pc.replace_substring(mantissas, ".", ""), "-0")
    whole = power + 1 if is_fixed else 1
    pointed = pc.ascii_rtrim(pc.binary_replace_slice(pc.ascii_rpad(digits, whole, "0"), whole, whole, "."), ".")
    return join(_signs(texts), pointed, "" if is_fixed else f"e{power:+03}")


def _signs(texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.starts_with(texts, "-"), "-", "")


def _avoid_ties(texts: pa.Array, values: Vector) -> pa.Array:
    """Arrow may write a large float as the point halfway to its neighbour, like 1e+23. PostgreSQL adds a digit."""
    bits = np.finfo(values.dtype).nmant + 1
    is_large = np.isfinite(values) & (np.abs(values) >= 2.0**bits)
    if not is_large.any():
        return texts
    fractions, exponents = np.frexp(np.abs(np.where(is_large, values, 1)))
    doubled = np.ldexp(fractions, bits + 1).astype(np.int64)
    # A halfway point is written only if it is a multiple of the least power of ten that exceeds the floats' distance.
    fives = 5 ** np.clip(((exponents - bits) * math.log10(2)).astype(np.int64) + 1, 0, 27)
    may_tie = is_large & (((doubled + 1) % fives == 0) | ((doubled - 1) % fives == 0))

    def rewrite(chosen: pa.Array) -> pa.Array:
        rows = zip(chosen.to_pylist(), values[may_tie].tolist(), (exponents[may_tie] - bits).tolist(), strict=True)
        return pa.array((_untied(*row) for row in rows), pa.string())

    return patch(texts, may_tie, rewrite)


def _untied(text: str, value: float, distance_bits: int) -> str:
    if 2 * abs(int(Decimal(text)) - int(value)) != 2**distance_bits:
        return text
    places = len(str(abs(int(value)))) - len(str(2**distance_bits))
    return f"{value:.{places}e}"


def spell_numerics(numbers: pa.Array) -> pa.Array:
    """Integers, decimals or floats without an exponent."""
    arrow = numbers.type
    if pa.types.is_floating(arrow):
        texts = spell_floats(numbers)
        return patch(texts, mask_of(pc.match_substring(texts, "e")), _without_exponents)
    texts = numbers.cast(pa.string())
    if pa.types.is_decimal(arrow) and not 0 <= arrow.scale <= 6 and b"E" in text_bytes(texts).to_pybytes():
        if arrow.scale < 0:
            return _without_exponents(texts)
        unscaled = {4: pa.decimal32, 8: pa.decimal64, 16: pa.decimal128, 32: pa.decimal256}[arrow.byte_width]
        texts = numbers.view(unscaled(arrow.precision, 0)).cast(pa.string())
        digits = pc.ascii_lpad(pc.ascii_ltrim(texts, "-"), arrow.scale + 1, "0")
        return join(_signs(texts), pc.binary_replace_slice(digits, -arrow.scale, -arrow.scale, "."))
    return texts


def _without_exponents(texts: pa.Array) -> pa.Array:
    return pa.array((text and f"{Decimal(text):f}" for text in texts.to_pylist()), pa.string())


def pack_numerics(texts: pa.Array) -> pa.Array:
    """Numerics as cells: a count of groups, the place of the first, a sign, a scale, and the groups of four digits."""
    if len(texts) <= FEW_ROWS:
        return _pack_each(texts)
    is_odd = (sizes_of(texts) > _MATRIX_WIDTH_MAX) | mask_of(pc.is_in(texts, pa.array(list(NOT_FINITE))))
    cells = _pack_together(pc.if_else(is_odd, None, texts) if is_odd.any() else texts)
    return patch(cells, is_odd, lambda _: _pack_each(texts.filter(is_odd)))


def _pack_each(texts: pa.Array) -> pa.Array:
    return pa.array([text and _pack_numeric(text) for text in texts.to_pylist()], pa.binary())


def _pack_numeric(text: str) -> bytes:
    if text in NOT_FINITE:  # PostgreSQL sends a scale of 32 with its infinities.
        return struct.pack("!4H", 0, 0, NOT_FINITE[text], 0 if text == "NaN" else 32)
    whole, _, fraction = text.lstrip("-").partition(".")
    digits = "0" * (-len(whole) % 4) + whole + fraction + "000"
    groups = [int(digits[start : start + 4]) for start in range(0, len(digits) - 3, 4)]
    used = [place for place, group in enumerate(groups) if group]
    if not used:
        return struct.pack("!4H", 0, 0, 0, len(fraction))
    groups = groups[used[0] : used[-1] + 1]
    head = (len(groups), (len(whole) - 1) // 4 - used[0], NEGATIVE * text.startswith("-"), len(fraction))
    return struct.pack(f"!HhHH{len(groups)}H", *head, *groups)


def _pack_together(texts: pa.Array) -> pa.Array:
    filled = texts.fill_null("0") if texts.null_count else texts
    data = data_of(filled)
    offsets = offsets_of(filled)
    ends = offsets[1:]
    is_negative = data[offsets[:-1]] == ord("-")
    starts = offsets[:-1] + is_negative
    found = pc.find_substring(filled, ".").to_numpy()
    points = np.where(found < 0, ends, offsets[:-1] + found)
    scales = np.maximum(ends - points - 1, 0)

    # The digits go into a matrix in which all the points are in line.
    whole_groups = -(-int((points - starts).max()) // 4)
    steps = np.arange(-4 * whole_groups, 4 * -(-int(scales.max()) // 4), dtype=np.int32)
    places = points[:, None] + (steps + (steps >= 0))
    is_digit = (places >= starts[:, None]) & (places < ends[:, None])
    digits = (data.take(places, mode="clip") - ord("0")) * is_digit
    groups = digits.reshape(len(texts), -1, 4) @ PLACE_VALUES

    is_nonzero = groups != 0
    has_digits = is_nonzero.any(axis=1)
    first = is_nonzero.argmax(axis=1)
    counts = (groups.shape[1] - is_nonzero[:, ::-1].argmax(axis=1) - first) * has_digits
    words = np.empty((len(texts), 4 + groups.shape[1]), ">u2")
    words[:, 0] = counts
    words[:, 1] = (whole_groups - 1 - first) * has_digits
    words[:, 2] = NEGATIVE * (is_negative & has_digits)
    words[:, 3] = scales
    words[:, 4:] = groups
    columns = np.arange(-4, groups.shape[1])
    is_sent = (columns < 0) | ((columns >= first[:, None]) & (columns < (first + counts)[:, None]))
    return from_offsets(offsets_from(8 + 2 * counts), words[is_sent], texts)
