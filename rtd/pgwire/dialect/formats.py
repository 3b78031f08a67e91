"""The formats of `to_char`, `to_date` and `to_timestamp`. A pattern that rtd lacks is refused."""

import re

from rtd.pgwire import types
from rtd.pgwire.dialect import numeric
from rtd.pgwire.dialect.typed import Value, fill, template_string, unsupported

_NUMBERS = {
    "YYYY": ("year({0})", 4),
    "YYY": ("year({0}) % 1000", 3),
    "YY": ("year({0}) % 100", 2),
    "Y": ("year({0}) % 10", 1),
    "IYYY": ("isoyear({0})", 4),
    "IY": ("isoyear({0}) % 100", 2),
    "CC": ("century({0})", 2),
    "Q": ("quarter({0})", 1),
    "MM": ("month({0})", 2),
    "WW": ("(dayofyear({0}) + 6) // 7", 2),
    "W": ("(day({0}) + 6) // 7", 1),
    "IW": ("week({0})", 2),
    "DDD": ("dayofyear({0})", 3),
    "DD": ("day({0})", 2),
    "D": ("dayofweek({0}) + 1", 1),
    "ID": ("isodow({0})", 1),
    "HH24": ("hour({0})", 2),
    "HH12": ("(hour({0}) + 11) % 12 + 1", 2),
    "HH": ("(hour({0}) + 11) % 12 + 1", 2),
    "MI": ("minute({0})", 2),
    "SSSS": ("hour({0}) * 3600 + minute({0}) * 60 + second({0})", 1),
    "SS": ("second({0})", 2),
    "MS": ("millisecond({0}) % 1000", 3),
    "US": ("microsecond({0}) % 1000000", 6),
    **{f"FF{n}": (f"microsecond({{0}}) % 1000000 // {10 ** (6 - n)}", n) for n in range(1, 7)},
}
_NAMES = {"MONTH": ("%B", 9), "MON": ("%b", 0), "DAY": ("%A", 9), "DY": ("%a", 0), "AM": ("%p", 0), "PM": ("%p", 0)}
_ZONE_HOURS = "printf('%+03d', timezone_hour({0}))"
_ZONE_MINUTES = "printf('%02d', abs(timezone_minute({0})))"
_ZONES = {
    "TZH": _ZONE_HOURS,
    "TZM": _ZONE_MINUTES,
    "OF": f"{_ZONE_HOURS} || replace(':' || {_ZONE_MINUTES}, ':00', '')",
}
_READ = {
    "YYYY": "%Y",
    "YY": "%y",
    "MM": "%m",
    "DDD": "%j",
    "DD": "%d",
    "HH24": "%H",
    "HH12": "%I",
    "HH": "%I",
    "MI": "%M",
    "SS": "%S",
    "MS": "%g",
    "US": "%f",
    "FF3": "%g",
    "FF6": "%f",
    "OF": "%z",
    "TZH:TZM": "%z",
    "TZH": "%z",
    **{name: code for name, (code, _) in _NAMES.items()},
}
_LACKING = (
    "Y,YYY",
    "IYY",
    "IDDD",
    "I",
    "J",
    "RM",
    "TZ",
    "BC",
    "AD",
    "B.C.",
    "A.D.",
    "A.M.",
    "P.M.",
    "SSSSS",
    "FX",
)
_NUMBER_FORMAT = re.compile(r"(FM)?(\$?)(S?)([90][90,G]*)?(?:([.D])([90]*))?(%?)", re.IGNORECASE)
_READ_FORMAT_LENGTH_MAX = 200
_SEPARATORS = r"[^\pL\pN]+"


def _pieces(patterns: list[str]) -> re.Pattern[str]:
    """Finds a pattern with its prefix and suffix, or else text. A pattern is all in one case, or a capitalized name."""
    spellings = {*patterns, *map(str.lower, patterns), *(name.title() for name in _NAMES if name[1] != "M")}
    choices = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.compile(rf'(FM|fm|TM|tm)?({choices})(TH|th)?|"((?:[^"\\]|\\.)*)"?|(.)', re.DOTALL)


_WRITTEN = _pieces([*_NUMBERS, *_NAMES, *_ZONES, *_LACKING])
_PARSED = _pieces([*_NUMBERS, *_READ, *_ZONES, *_LACKING])


def write_moment(value: Value, form: Value) -> str:
    pieces = [
        _written(value, piece[2], piece[1] or "", piece[3]) if piece[2] else template_string(_text_of(piece))
        for piece in _WRITTEN.finditer(form.text)
    ]
    return f"CASE WHEN {{0}} IS NOT NULL THEN concat({', '.join(pieces)}) END" if pieces else "CAST(NULL AS VARCHAR)"


def _text_of(piece: re.Match[str]) -> str:
    return piece[5] or re.sub(r"\\(.)", r"\1", piece[4])


def _written(value: Value, pattern: str, prefix: str, suffix: str | None) -> str:
    name = pattern.upper()
    # TM asks for a name in the locale's language, which is English, and also leaves out its padding.
    is_trimmed = prefix.upper() == "FM" or bool(prefix and name in _NAMES)
    if name in _NUMBERS:
        field, width = _NUMBERS[name]
        digits = f"printf('%0{1 if is_trimmed and name not in ('MS', 'US') else width}d', {field})"
        if not suffix:
            return digits
        ending = f"CASE WHEN ({field}) % 100 // 10 <> 1 THEN ['st', 'nd', 'rd'][({field}) % 10] END"
        return f"{digits} || {'upper' if suffix.isupper() else 'lower'}(coalesce({ending}, 'th'))"
    if name in ("AM", "PM"):
        half = "CASE WHEN hour({0}) % 24 < 12 THEN 'AM' ELSE 'PM' END"
        return half if pattern.isupper() else f"lower({half})"
    if name in _NAMES and value.type in (types.TIMESTAMP, types.TIMESTAMPTZ):
        code, width = _NAMES[name]
        text = f"strftime({{0}}, '{code}')"
        text = f"upper({text})" if pattern.isupper() else f"lower({text})" if pattern.islower() else text
        return f"rpad({text}, {width}, ' ')" if width and not is_trimmed else text
    if name in _ZONES:
        return _ZONES[name]
    raise unsupported(f"the pattern {pattern} in to_char of {value.type.sql_name}")


def read_moment(_: Value, form: Value) -> str:
    """As in PostgreSQL, any separator stands for any other, and the text may be shorter or longer than the format."""
    if len(form.text) > _READ_FORMAT_LENGTH_MAX:
        raise unsupported(f"a format of more than {_READ_FORMAT_LENGTH_MAX} characters in to_date and to_timestamp")
    codes: list[str] = []
    for piece in _PARSED.finditer(form.text):
        if piece[2] and (piece[2].upper() not in _READ or piece[3]):
            raise unsupported(f"the pattern {piece[0]} in to_date and to_timestamp")
        codes.append(_READ[piece[2].upper()] if piece[2] else _text_of(piece).replace("%", "%%"))
    text = "trim({0})"
    if "%z" not in codes:
        text = f"trim(regexp_replace({{0}}, '{_SEPARATORS}', ' ', 'g'))"
        codes = [re.sub(r"[\W_]+", " ", code) if not re.fullmatch(r"%\w", code) else code for code in codes]
        words = len("".join(codes).split())
        text = rf"trim(regexp_extract({text}, '^(\S+ ?){{0,{words}}}'))"
    ends = [end for end in range(len(codes), 0, -1) if codes[end - 1].strip()]
    forms = [template_string(re.sub(" +", " ", "".join(codes[:end])).strip()) for end in ends]
    moment = f"strptime({text}, [{', '.join(forms or [chr(39) * 2])}])"
    if "%I" in codes and "%p" not in codes:  # The morning is meant, whose 12 is 0.
        return f"invoke(lambda _moment: _moment - to_hours(hour(_moment) // 12 * 12), {moment})"
    return moment


def write_number(value: Value, form: Value) -> Value:
    match = _NUMBER_FORMAT.fullmatch(form.text)
    if not match or not (match[4] or match[6]):
        raise unsupported(f"the format {form.text} in to_char of a number")
    is_trimmed, currency, signed, point, percent = match[1], match[2], match[3], match[5], match[7]
    whole, fraction = (match[4] or "").upper().replace("G", ","), match[6] or ""
    places = whole.replace(",", "")
    if "," in whole and not re.fullmatch(r"\d{1,3}(,\d{3})+", whole):
        raise unsupported(f"the format {form.text}, whose groups do not have three digits,")
    # A float is rounded by its exact value, and a tie to the even digit.
    source = f"printf('%.{len(fraction)}f', {value.sql})" if value.type is types.FLOAT8 else value.sql
    exact = numeric.resized(source, 38, len(fraction)).sql
    least = len(places.lstrip("9")) or int(not fraction)
    digits = "ltrim(split_part(CAST(abs({0}) AS VARCHAR), '.', 1), '0')"
    text = f"(repeat('0', {least} - length({digits})) || {digits})"
    if "," in whole:
        text = rf"ltrim(reverse(regexp_replace(reverse({text}), '(\d\d\d)', '\1,', 'g')), ',')"
    rest = "split_part(CAST({0} AS VARCHAR), '.', 2)"
    if is_trimmed:
        kept = len(fraction.rstrip("9"))
        rest = f"left({rest}, {kept}) || rtrim(substr({rest}, {kept + 1}), '0')"
        text = text if kept else f"CASE WHEN {{0}} = 0 AND {least} = 0 THEN '0' ELSE {text} END"
    text += f" || '.' || {rest}" if point else ""
    hashes = re.sub(r"\d", "#", f"{whole}{'.' if point else ''}{fraction}")
    sign = f"CASE WHEN {{0}} < 0 THEN '-' ELSE '{'+' if signed else ''}' END"
    text = f"{sign} || CASE WHEN length({digits}) > {len(places)} THEN '{hashes}' ELSE {text} END"
    text = text if is_trimmed else f"lpad({text}, {len(hashes) + 1}, ' ')"
    return Value(fill(f"('{currency}' || {text} || '{percent}')", exact), types.TEXT)
