"""The accuracy that every op promises."""

import torch

ONE_ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11, torch.float32: 1e-5}


def comparable(x):
    """torch does not mix FP8 with other dtypes."""
    return x.float() if x.dtype == torch.float8_e4m3fn else x


def same(a, b):
    a, b = comparable(a), comparable(b)
    return (a == b) | (a.isnan() & b.isnan())


def first_index(mask):
    return tuple(mask.nonzero()[0].tolist())


class Expected:
    """What one tensor must hold after a call.

    Its error against `exact`, the reference in float64, may be twice that of `rounded`, the
    reference in `dtype`, plus one rounding: both in the largest element and in the 2-norm, which
    `by_row` takes of each row alone. Integers, infinities and the elements that the reference left
    as they were `before` must be equal. Where the reference made a NaN, any value will do.
    """

    def __init__(self, exact, rounded, before, dtype, by_row=False):
        rounded = comparable(rounded)
        self.exact, self.rounded = exact.double(), rounded
        self.rows = len(exact) if by_row else 1
        self.fixed = exact.isinf() if exact.is_floating_point() else exact.isfinite()
        if before is not None:
            self.fixed |= same(exact, before)
        self.free = exact.isnan() & ~self.fixed
        self.measured = ~(self.fixed | self.free)
        one_rounding = ONE_ROUNDING.get(dtype, 0)
        self.bounds = 2 * self.norms(rounded - self.exact) + one_rounding * self.norms(self.exact)

    def norms(self, x):
        """The largest magnitude, then the 2-norm of each row."""
        x = x.where(self.measured, 0).reshape(self.rows, -1)
        return torch.cat([x.abs().max()[None], x.norm(dim=1)])

    def holds(self, actual):
        """A boolean tensor, so that a caller can wait for the device once."""
        within = self.norms(comparable(actual) - self.exact) <= self.bounds
        return within.all() & (same(actual, self.exact) | ~self.fixed).all()

    def explain(self, actual):
        actual = comparable(actual)

        def element(index):
            got, exact, rounded = (x[index].item() for x in (actual, self.exact, self.rounded))
            return f"at {list(index)} got {got:.7g}, exact {exact:.7g}, reference {rounded:.7g}"

        def extent(mask):
            at = mask.nonzero()
            box = f"{at.amin(0).tolist()} to {at.amax(0).tolist()}"
            return f"{len(at)} of {list(mask.shape)} elements, from {box}"

        unequal = self.fixed & ~same(actual, self.exact)
        if unequal.any():
            return f"{extent(unequal)} must be equal and are not; {element(first_index(unequal))}"
        error = (actual - self.exact).abs().where(self.measured, 0)
        if error.isnan().any():
            return f"{extent(error.isnan())} are NaN; {element(first_index(error.isnan()))}"
        errors = self.norms(error)
        (worst,) = first_index(errors > self.bounds)
        norm = "largest error" if worst == 0 else f"2-norm of the error (row {worst - 1})"
        return (
            f"{norm} {errors[worst]:.4g} > bound {self.bounds[worst]:.4g}; "
            f"worst {element(first_index(error == error.max()))}; "
            f"{extent(error >= min(self.bounds[0], error.max() / 2))} stand out"
        )
