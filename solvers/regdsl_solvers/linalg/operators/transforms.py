"""Operators with fast products and inverses: differences, orthonormal transforms and low-rank updates."""

from functools import cache, cached_property
from math import comb, prod
from typing import Any

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, Mask
from regdsl_solvers.common.errors import Error
from regdsl_solvers.linalg.operators.base import Basis, Invertible, Operator

# Up to this length, a product with the matrix is faster than the FFT.
_MAX_COSINE_MATRIX_SIZE = 128


def _apply_difference_adjoint(rows: Array) -> Array:
    result = np.zeros((len(rows), rows.shape[1] + 1))
    result[:, 1:] = rows
    result[:, :-1] -= rows
    return result


class Differences(Operator):
    """Forward differences of the given `order`."""

    def __init__(self, size: int, order: int = 1) -> None:
        self.order = order
        self.shape = (size - order, size)

    def apply(self, rows: Array) -> Array:
        return np.diff(rows, self.order)

    def adjoint(self, rows: Array) -> Array:
        for _ in range(self.order):
            rows = _apply_difference_adjoint(rows)
        return rows

    @property
    def entry_count(self) -> int:
        return self.shape[0] * (self.order + 1)

    @property
    def is_sparse(self) -> bool:
        return True

    @cached_property
    def matrix(self) -> AnyMatrix:
        stencil = [float((-1) ** (self.order - k) * comb(self.order, k)) for k in range(self.order + 1)]
        return sp.diags_array(stencil, offsets=range(self.order + 1), shape=self.shape, format="csr")

    @cached_property
    def basis(self) -> Basis | None:
        rows = np.arange(self.shape[0])
        return Basis(Smooth(self.shape[1], self.order), rows, rows + self.order)


class Smooth(Invertible):
    """The means of the differences of each order below `order`, then the differences of that order."""

    def __init__(self, size: int, order: int = 1) -> None:
        self.order = order
        self.shape = (size, size)

    def apply(self, rows: Array) -> Array:
        result = np.array(rows)
        for start in range(self.order):
            tail = result[:, start:]
            mean = tail.mean(axis=1)
            tail[:, 1:] = np.diff(tail)
            tail[:, 0] = mean
        return result

    def adjoint(self, rows: Array) -> Array:
        result = np.array(rows)
        for start in reversed(range(self.order)):
            tail = result[:, start:]
            tail[:] = tail[:, :1] / tail.shape[1] + _apply_difference_adjoint(tail[:, 1:])
        return result

    def solve(self, rows: Array) -> Array:
        result = np.array(rows)
        for start in reversed(range(self.order)):
            tail = result[:, start:]
            mean = tail[:, :1].copy()
            tail[:, 0] = 0
            np.cumsum(tail, axis=1, out=tail)
            tail += mean - tail.mean(axis=1, keepdims=True)
        return result

    def solve_adjoint(self, rows: Array) -> Array:
        result = np.array(rows)
        for start in range(self.order):
            tail = result[:, start:]
            total = tail @ np.ones(tail.shape[1])
            tail -= total[:, None] / tail.shape[1]
            np.cumsum(tail[:, ::-1], axis=1, out=tail[:, ::-1])
            tail[:, 0] = total
        return result

    @property
    def entry_count(self) -> int:
        return self.shape[0] * (2 * self.order + 1)

    @property
    def is_sparse(self) -> bool:
        return True

    @cached_property
    def matrix(self) -> AnyMatrix:
        size = self.shape[0]
        means = self.adjoint(np.eye(self.order, size))
        return sp.vstack([sp.csr_array(means), Differences(size, self.order).matrix], format="csr")


class Orthonormal(Invertible):
    """A transform of row-major signals of the shape `axes` whose inverse is its adjoint."""

    def __init__(self, axes: tuple[int, ...]) -> None:
        self.axes = axes
        self.shape = (prod(axes), prod(axes))
        self._signal_axes = tuple(range(1, len(axes) + 1))

    def solve(self, rows: Array) -> Array:
        return self.adjoint(rows)

    def solve_adjoint(self, rows: Array) -> Array:
        return self.apply(rows)

    @property
    def product_cost(self) -> int:
        return 30 * self.shape[0]


class Cosine(Orthonormal):
    """The DCT-II along every axis."""

    def apply(self, rows: Array) -> Array:
        return self._transform(rows, dct_type=2)

    def adjoint(self, rows: Array) -> Array:
        return self._transform(rows, dct_type=3)

    def _transform(self, rows: Array, dct_type: int) -> Array:
        from scipy.fft import dct

        result = rows
        for axis, size in enumerate(self.axes):
            signals = result.reshape(-1, size, prod(self.axes[axis + 1 :]))
            if size > _MAX_COSINE_MATRIX_SIZE:
                result = dct(signals, dct_type, axis=1, norm="ortho")
            else:
                matrix = _get_cosine_matrix(size, dct_type)
                result = signals[:, :, 0] @ matrix.T if signals.shape[2] == 1 else matrix @ signals
        return result.reshape(rows.shape)


@cache
def _get_cosine_matrix(size: int, dct_type: int) -> Array:
    from scipy.fft import dct

    matrix = np.asarray(dct(np.eye(size), dct_type, axis=0, norm="ortho"))
    matrix.flags.writeable = False  # all threads share it
    return matrix


class Wavelet(Orthonormal):
    """A periodic wavelet transform, as deep as the sizes can be halved, with the coarsest level first."""

    def __init__(self, name: str, axes: tuple[int, ...]) -> None:
        import pywt

        super().__init__(axes)
        if name not in pywt.wavelist(kind="discrete") or not pywt.Wavelet(name).orthogonal or name == "dmey":
            raise Error(
                f"{name!r} is not an orthonormal wavelet; use haar, db1 to db38, sym2 to sym20 or coif1 to coif17"
            )
        self.name = name
        # The number of times that 2 divides every size.
        self.levels = min((size & -size).bit_length() - 1 for size in axes)
        if self.levels == 0:
            raise Error(f"an orthonormal wavelet transform needs an even size along every axis, got {axes}")

    def _decompose(self, rows: Array) -> tuple[Array, Any]:
        import pywt

        # pywt.wavedecn would warn about boundary effects, which a periodic signal does not have.
        approximation = rows.reshape(-1, *self.axes)
        details = []
        for _ in range(self.levels):
            bands = pywt.dwtn(approximation, self.name, "periodization", self._signal_axes)
            approximation = bands.pop("a" * len(self.axes))
            details.append(bands)
        packed, band_slices = pywt.coeffs_to_array([approximation, *reversed(details)], axes=self._signal_axes)
        return packed.reshape(rows.shape), band_slices

    @cached_property
    def _band_slices(self) -> list[Any]:
        coarse, *details = self._decompose(np.zeros((1, self.shape[0])))[1]
        all_rows = (slice(None),)
        return [
            all_rows + coarse[1:],
            *({key: all_rows + band[1:] for key, band in level.items()} for level in details),
        ]

    def apply(self, rows: Array) -> Array:
        return self._decompose(rows)[0]

    def adjoint(self, rows: Array) -> Array:
        import pywt

        levels = pywt.array_to_coeffs(rows.reshape(-1, *self.axes), self._band_slices)
        return np.asarray(pywt.waverecn(levels, self.name, "periodization", self._signal_axes)).reshape(rows.shape)


class SpectralScaling(Invertible):
    """Scales the orthonormal rows of `directions` by `gains`, and their complement by `complement_gain`."""

    def __init__(self, directions: Array, gains: Array, complement_gain: float = 1.0) -> None:
        self.directions = directions
        self.gains = gains
        self.complement_gain = complement_gain
        self.shape = (directions.shape[1], directions.shape[1])

    def _apply_power(self, rows: Array, power: int) -> Array:
        complement_gain = self.complement_gain**power if len(self.gains) < self.shape[0] else 0.0
        coordinates = (rows @ self.directions.T) * (self.gains**power - complement_gain)
        return np.asarray(coordinates @ self.directions + complement_gain * rows)

    def apply(self, rows: Array) -> Array:
        return self._apply_power(rows, 1)

    def solve(self, rows: Array) -> Array:
        return self._apply_power(rows, -1)

    adjoint = apply
    solve_adjoint = solve

    @property
    def product_cost(self) -> int:
        return 2 * self.directions.size


class _Reflections(Invertible):
    """An orthogonal matrix I − V·T·Vᵀ whose first rows span those of `directions`, from Householder's QR."""

    def __init__(self, directions: Array) -> None:
        count, width = directions.shape
        packed, scales = np.linalg.qr(directions.T, mode="raw")
        self._vectors = np.triu(packed, 1) + np.eye(count, width)
        self.shape = (width, width)
        inner_products = np.triu(self._vectors @ self._vectors.T, 1)
        self._triangle = np.linalg.solve(np.eye(count) + scales[:, None] * inner_products, np.diag(scales))

    def apply(self, rows: Array) -> Array:
        return np.asarray(rows - (rows @ self._vectors.T @ self._triangle) @ self._vectors)

    def adjoint(self, rows: Array) -> Array:
        return np.asarray(rows - (rows @ self._vectors.T @ self._triangle.T) @ self._vectors)

    solve = adjoint
    solve_adjoint = apply

    @property
    def product_cost(self) -> int:
        return 2 * int(self._vectors.size)


class Complement(Operator):
    """Orthonormal coordinates in the orthogonal complement of the independent rows of `directions`."""

    def __init__(self, directions: Array) -> None:
        self._rotation = _Reflections(directions)
        self._direction_count = len(directions)
        self.shape = (directions.shape[1] - len(directions), directions.shape[1])

    def apply(self, rows: Array) -> Array:
        return self._rotation.apply(rows)[:, self._direction_count :]

    def adjoint(self, rows: Array) -> Array:
        return self._rotation.adjoint(np.hstack([np.zeros((len(rows), self._direction_count)), rows]))

    @property
    def product_cost(self) -> int:
        return self._rotation.product_cost

    @cached_property
    def basis(self) -> Basis | None:
        rows = np.arange(self.shape[0])
        return Basis(self._rotation, rows, rows + self._direction_count)


class Shear(Invertible):
    """Maps (w, v) to (w − Rᵀv, v), for the rows R of `directions`."""

    def __init__(self, directions: Array) -> None:
        self.directions = directions
        self._width = directions.shape[1]
        self.shape = (sum(directions.shape), sum(directions.shape))

    def _apply_shear(self, rows: Array, sign: int) -> Array:
        w, v = np.hsplit(rows, [self._width])
        return np.hstack([w + (sign * v) @ self.directions, v])

    def _apply_shear_adjoint(self, rows: Array, sign: int) -> Array:
        w, v = np.hsplit(rows, [self._width])
        return np.hstack([w, v + sign * (w @ self.directions.T)])

    def apply(self, rows: Array) -> Array:
        return self._apply_shear(rows, -1)

    def adjoint(self, rows: Array) -> Array:
        return self._apply_shear_adjoint(rows, -1)

    def solve(self, rows: Array) -> Array:
        return self._apply_shear(rows, 1)

    def solve_adjoint(self, rows: Array) -> Array:
        return self._apply_shear_adjoint(rows, 1)

    @property
    def transformed_mask(self) -> Mask:
        return np.asarray(np.arange(self.shape[0]) < self._width)

    @property
    def product_cost(self) -> int:
        return self.directions.size


class Remainder(Operator):
    """Maps (w, v) to the residual w − Rᵀv, for the rows R of `directions`."""

    def __init__(self, directions: Array) -> None:
        self._shear = Shear(directions)
        self.shape = (directions.shape[1], sum(directions.shape))

    def apply(self, rows: Array) -> Array:
        return self._shear.apply(rows)[:, : self.shape[0]]

    def adjoint(self, rows: Array) -> Array:
        return np.hstack([rows, -(rows @ self._shear.directions.T)])

    @property
    def entry_count(self) -> int:
        return self.shape[0] + self._shear.directions.size

    @property
    def is_sparse(self) -> bool:
        return True

    @cached_property
    def matrix(self) -> AnyMatrix:
        return sp.hstack([sp.eye_array(self.shape[0]), sp.csr_array(-self._shear.directions.T)], format="csr")

    @cached_property
    def basis(self) -> Basis | None:
        rows = np.arange(self.shape[0])
        return Basis(self._shear, rows, rows)
