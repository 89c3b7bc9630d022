"""Numbers as people's files spell them."""

import re
from collections.abc import Mapping, Set
from decimal import Decimal

# Spreadsheets write 3 as 3.0, and `numpy.savetxt` as 3.000000000000000000e+00.
NUMBER = re.compile(r"[+-]?\d+(\.\d*)?([eE][+-]\d\d)?")


def whole_number(value: object) -> int | None:
    """The integer that a value is or spells, if any."""
    # A pickle may hold containers, or a number, that are far too large to spell.
    if isinstance(value, Mapping | list | tuple | Set) or is_huge(value):
        return None
    if not NUMBER.fullmatch(text := str(value).strip()):
        return None
    number = Decimal(text)
    return int(number) if abs(number) < 2**63 and number == int(number) else None


def is_huge(value: object) -> bool:
    """Whether it is an integer so long that turning it into text is slow, or raises."""
    return isinstance(value, int) and value.bit_length() > 1024
