"""Linear operators: the A of each penalty g(A·z)."""

from regdsl_solvers.linalg.operators.base import (
    Basis,
    Identity,
    Inverse,
    Invertible,
    InvertibleProduct,
    Operator,
    Product,
    Select,
    is_coordinate_selection,
)
from regdsl_solvers.linalg.operators.composite import Blocks, embed_operator, stack_operators
from regdsl_solvers.linalg.operators.explicit import (
    Edges,
    Factored,
    Matrix,
    create_edge_differences,
    create_grid_differences,
    create_operator,
    label_components,
)
from regdsl_solvers.linalg.operators.transforms import (
    Complement,
    Cosine,
    Differences,
    Remainder,
    Smooth,
    SpectralScaling,
    Wavelet,
)

__all__ = [
    "Basis",
    "Blocks",
    "Complement",
    "Cosine",
    "Differences",
    "Edges",
    "Factored",
    "Identity",
    "Inverse",
    "Invertible",
    "InvertibleProduct",
    "Matrix",
    "Operator",
    "Product",
    "Remainder",
    "Select",
    "Smooth",
    "SpectralScaling",
    "Wavelet",
    "create_edge_differences",
    "create_grid_differences",
    "create_operator",
    "embed_operator",
    "is_coordinate_selection",
    "label_components",
    "stack_operators",
]
