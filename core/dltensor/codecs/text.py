"""Names the encoding of text."""

from __future__ import annotations

from collections.abc import Sequence

# An unrestricted guess would take a short Windows-1252 file for some other code page.
_USUAL = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def detect_encoding(data: bytes, among: Sequence[str] = _USUAL) -> str:
    """Return the codec for `data`, which may end within a character. "ascii" rules none out."""
    if data.isascii() and b"\0" not in data:
        return "ascii"  # chardet takes longer to start than a small conversion takes
    import chardet

    found = chardet.detect(
        data, max_bytes=len(data), include_encodings=among, no_match_encoding=among[-1]
    )
    return found["encoding"] or among[0]


def decode_label(data: bytes) -> str:
    """Decode a name or attribute. Old writers used whatever code page they ran in."""
    # The space keeps a last Latin-1 letter from passing for half of a UTF-8 character.
    return data.decode(detect_encoding(data + b" ", ("utf-8", "latin-1")), "replace")
