"""Matches names and values that differ only in letter case or whitespace."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable


def fold_spelling(text: str) -> str:
    """Return `text` case-folded, in Unicode NFC, stripped, and with each run of whitespace as one space."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def group_spellings[K: Hashable](texts: Iterable[str], get_key: Callable[[str], K]) -> defaultdict[K, list[str]]:
    groups = defaultdict(list)
    for text in texts:
        groups[get_key(text)].append(text)
    return groups


def match_spellings(present: Iterable[str], expected: Iterable[str]) -> dict[str, str]:
    """Map present names to expected ones, where neither has an exact match and no other name competes."""
    present = set(present)
    expected = set(expected)
    if expected <= present:
        return {}
    unmatched = group_spellings(present - expected, fold_spelling)
    absent = group_spellings(sorted(expected - present), fold_spelling)
    return {unmatched[key][0]: names[0] for key, names in absent.items() if len(names) == len(unmatched[key]) == 1}
