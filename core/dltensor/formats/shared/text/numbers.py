"""Numbers from text: many lines at once through numpy's parser, or one cell with every care."""

from __future__ import annotations

import re
import warnings
from typing import Any

from dltensor.model.lazy import NDArray, np

_MISSING = frozenset(
    r"""na n/a n.a. #n/a #na <na> null none nil missing ? \n nan(ind) -nan(ind) nan(snan)
    1.#ind -1.#ind 1.#qnan -1.#qnan""".split()  # noqa: SIM905
)
_WORDS = {
    **dict.fromkeys(("", "#n/a n/a", *_MISSING), "nan"),
    **{sign + word: sign + "inf" for sign in ("", "+", "-") for word in ("∞", "1.#inf")},
    **{sign + w: sign + w for sign in ("", "+", "-") for w in ("nan", "inf", "infinity")},
}
_MONEY = r"(?:(?:us|r|a|c|hk|nz)?\$|[€£¥₹₩₽₺₪]|usd|eur|gbp|chf|jpy)"
_NUMBER = re.compile(
    rf"""(?P<open>\()? (?:{_MONEY}\s?)? (?P<sign>[-+]?) (?:{_MONEY}\s?)? (?=\.?\d)
    (?P<whole> \d* | [1-9]\d{{0,2}} (?P<gap>[,'\u2019 ]) \d{{3}} (?:(?P=gap)\d{{3}})*
        | [1-9]\d?(?:,\d\d)+,\d{{3}} )
    (?P<fraction>\.\d*)? (?: (?:e|d(?=[-+])|(?(fraction)d|(?!))) (?P<power>[-+]?\d{{1,9}}) )?
    (?: \s? (?:(?P<percent>%)|{_MONEY}) )? (?(open)\))""",
    re.VERBOSE,
)
# Minus signs and dashes, no-break and thin spaces, full-width marks; and the invisible ones.
_TYPOGRAPHY = str.maketrans(
    "\u2212\u2013\u2010\u2011\xa0\u202f\u2009\uff0d\uff0b\uff0e", "----   -+.", "\u200b\u200e"
)


def respelled(cell: str) -> str | None:
    """A number as `float` reads it, whose decimal mark must be a point. None for other text.

    An integer stays digits alone. What stands for a missing value becomes `nan`.
    """
    text = (cell if cell.isascii() else cell.translate(_TYPOGRAPHY)).strip().lower()
    if word := _WORDS.get(text):
        return word
    if text[0] in "'=":  # how a spreadsheet is told to keep a number as typed
        text = text.strip("'=\"")
    if text.endswith("-"):  # as SAP exports it
        text = "-" + text[:-1]
    if not (found := _NUMBER.fullmatch(text)):
        return None
    whole = found["whole"].replace(found["gap"] or ",", "")
    digits = (found["sign"] or ("-" if found["open"] else "")) + whole + (found["fraction"] or "")
    if found["percent"]:  # moving the point rounds once, where dividing would round twice
        return f"{digits}e{int(found['power'] or 0) - 2}"
    return f"{digits}e{found['power']}" if found["power"] else digits


def has_fraction(text: str) -> bool:
    """Whether plainly spelled numbers are anything but integers."""
    return any(char in text for char in ".eEnN")


def loaded(lines: list[str], dtype: Any, delimiter: str | None = None) -> NDArray | None:
    """Rows of plain numbers, or None if they are anything else. Some line must not be blank."""
    if np.lib.NumpyVersion(np.__version__) < "1.24.4":  # whose loadtxt can crash on odd text
        return None
    with warnings.catch_warnings():
        # Older numpy reads 1.7 as the integer 1, with only this warning.
        warnings.filterwarnings("error", "loadtxt", DeprecationWarning)
        try:
            rows: NDArray = np.loadtxt(lines, dtype, comments=None, delimiter=delimiter, ndmin=2)
        except ValueError:
            return None
    return rows


def overflowed(values: NDArray, text: str) -> bool:
    """Whether a number such as 1e999 has become infinite, beside those that were spelled so."""
    count = int(np.count_nonzero(np.isinf(values)))
    return bool(count) and count != text.lower().count("inf")
