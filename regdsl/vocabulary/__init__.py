"""The functions of the language. Importing a module registers its functions."""

from regdsl.vocabulary import (
    codes,
    encoders,
    images,
    losses,
    multitask,
    operators,
    projection,
    reductions,
    requirements,
    selectors,
    terms,
    variable_terms,
)

__all__ = [
    "codes",
    "encoders",
    "images",
    "losses",
    "multitask",
    "operators",
    "projection",
    "reductions",
    "requirements",
    "selectors",
    "terms",
    "variable_terms",
]
