"""Text that a spreadsheet would run as a formula is stored behind an apostrophe (OWASP, "CSV Injection")."""

import pandas as pd

_FORMULA = r"'*\s*[=+\-@]"
_NUMBER = r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?"


def disarm(texts: pd.Series) -> pd.Series:
    if not texts.drop_duplicates().str.match(_FORMULA).any():
        return texts
    return texts.mask(texts.str.match(_FORMULA) & ~texts.str.fullmatch(_NUMBER), "'" + texts)


def restore(texts: pd.Series) -> pd.Series:
    if not texts.str.startswith("'").any():
        return texts
    return texts.mask(texts.str.match("'" + _FORMULA), texts.str.slice(1))
