"""The selectors, which choose the variables of a `columns` argument by kind or by exclusion."""

from regdsl.data.variables import LEVEL_KINDS, Selection
from regdsl.language.parameter_types import ColumnList
from regdsl.language.registry import register_function


@register_function("selector")
def all_numeric(context: object) -> Selection:
    """The variables that are numbers, including those that are encoded as splines."""
    return Selection(kinds=("numeric", "spline"))


@register_function("selector")
def all_categorical(context: object) -> Selection:
    """The variables that have levels, ordered or not, including bins."""
    return Selection(kinds=(*LEVEL_KINDS, "document"))


@register_function("selector")
def all_except(context: object, columns: ColumnList) -> Selection:
    """All the other variables.

    Parameters
    ----------
    columns : name, number, list or selector
        The variables to exclude.
    """
    return Selection(columns.items, columns.kinds, is_inverted=not columns.is_inverted)
