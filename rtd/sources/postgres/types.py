"""PostgreSQL's types: the rtd type that holds each, and what decides how its values are printed."""

import hashlib
from dataclasses import replace

import msgspec

from rtd.format.types import INTEGERS, TIMESTAMPS, DataType, Field
from rtd.sources.postgres.catalog import Attribute, Catalog

TEXT = DataType("STRING")

# Built-in types have fixed OIDs.
_TEXT_OID = 25
_MONEY = 790
_VARCHAR = 1043
_NUMERIC = 1700
# These are the reg… types and aclitem, which are printed as the names of other objects.
_REFERENCES = {24, 1033, 2202, 2203, 2204, 2205, 2206, 3734, 3769, 4089, 4096, 4191}
# A type that is not here is kept as PostgreSQL's text, which loses nothing.
_TYPES = {
    16: DataType("BOOLEAN"),
    17: DataType("BYTES"),
    20: DataType("BIGINT"),
    21: DataType("SMALLINT"),
    23: DataType("INT"),
    26: DataType("BIGINT"),
    700: DataType("FLOAT"),
    701: DataType("DOUBLE"),
    1082: DataType("DATE"),
    1114: DataType("TIMESTAMP", precision=6),
    1184: DataType("TIMESTAMP_LTZ", precision=6),
}
_EXACT_NUMBERS = (*INTEGERS, "DECIMAL")
_FLOATS = ("FLOAT", "DOUBLE")


class Spelling(msgspec.Struct, frozen=True, array_like=True):
    """What decides the text of a column's values. A type can change that with no change to any table."""

    digest: str
    labels: dict[str, int] | None = None
    """The labels of a column that is an enum, which are not in the digest because more may be added."""

    def is_kept_by(self, later: "Spelling") -> bool:
        """Whether every value that was read under this spelling is still printed so."""
        return self.digest == later.digest and (self.labels or {}).items() <= (later.labels or {}).items()


def family(oid: int) -> int:
    """The same number for two types between which a column can change without any change to its values."""
    return _TEXT_OID if oid == _VARCHAR else oid


class ColumnType:
    """The type of one column, as of one catalog."""

    def __init__(self, catalog: Catalog, attribute: Attribute) -> None:
        self._catalog = catalog
        self._oid = attribute.type_oid
        self._modifier = attribute.modifier
        self._is_flat = attribute.dimensions < 2
        while (kind := catalog.type_by_oid[self._oid]).base:
            self._oid = kind.base
            self._modifier = kind.modifier
        self._kind = kind

    @property
    def natural(self) -> DataType:
        """The rtd type that is most like it."""
        if self._oid == _NUMERIC:
            precision, scale = divmod(self._modifier - 4, 2**16)
            return DataType("DECIMAL", precision=precision, scale=scale) if scale <= precision <= 38 else TEXT
        if item := self._item:
            return DataType("ARRAY", children=(Field(-1, "element", item.natural),))
        return _TYPES.get(self._oid, TEXT)

    @property
    def _item(self) -> "ColumnType | None":
        if not self._kind.item or self._kind.delimiter != "," or not self._is_flat:
            return None
        return ColumnType(self._catalog, Attribute(0, "", self._kind.item, self._modifier, 0, False, False))

    def can_be(self, chosen: DataType, *, is_key: bool = False) -> bool:
        """Whether the column's text can be read as this type. A value that does not fit it is still refused."""
        natural = self.natural
        if replace(chosen, nullable=True) in (TEXT, natural):
            return True
        if item := self._item:
            return chosen.root == "ARRAY" and item.can_be(chosen.children[0].type)
        if self._oid == _NUMERIC or natural.root in INTEGERS:
            # Rounding could give two rows one key.
            return chosen.root in _EXACT_NUMBERS or (chosen.root in _FLOATS and not is_key)
        if natural.root == "FLOAT":
            return chosen.root == "DOUBLE"
        return natural.root in TIMESTAMPS and chosen.root == natural.root

    @property
    def can_be_key(self) -> bool:
        """Whether a key of rtd's can have the natural type."""
        return not self.natural.is_nested and self.natural.root not in _FLOATS

    @property
    def is_number_as_text(self) -> bool:
        item = self._item
        return item.is_number_as_text if item else self._oid == _NUMERIC and self.natural == TEXT

    @property
    def has_money(self) -> bool:
        return _MONEY in self._inside(self._oid)

    @property
    def names_objects(self) -> bool:
        return not _REFERENCES.isdisjoint(self._inside(self._oid))

    @property
    def is_alterable(self) -> bool:
        """Whether ALTER TYPE can change how its values are printed, as it can for an enum or a composite."""
        kinds = self._catalog.type_by_oid
        return any(kinds[oid].kind in "ec" for oid in self._inside(self._oid) if oid)

    def _inside(self, oid: int) -> list[int]:
        """A type and all that it is made of, in order."""
        kind = self._catalog.type_by_oid.get(oid)
        inner = [*filter(None, (kind.base, kind.item)), *kind.members] if kind else []
        return [oid, *(other for member in inner for other in self._inside(member))]

    @property
    def spelling(self) -> Spelling:
        if self._kind.kind == "e":
            return Spelling(str(self._oid), self._kind.labels)
        inside = self._inside(self._oid)
        if inside == [self._oid] and self._oid != _MONEY:
            return Spelling(str(family(self._oid)))
        labels = [self._catalog.type_by_oid[oid].labels for oid in inside if oid]
        text = repr((inside, labels, _MONEY in inside and self._catalog.money))
        return Spelling(hashlib.sha256(text.encode()).hexdigest()[:16])
