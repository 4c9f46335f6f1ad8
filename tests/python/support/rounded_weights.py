"""Checks each element of an attention result whose weights may have been rounded to bfloat16."""

import torch


def assert_within_rounding(out, exact, magnitudes, slack):
    """Checks `out` to one ulp plus `slack`, plus in bfloat16 what rounding the weights can add.

    `exact` is attention in float64, and `magnitudes` is the same with abs(v) for v. Rounding moves
    a weight by at most eps / 2 of itself. That moves the weighted sum by at most eps / 2 times
    `magnitudes`, and its divisor by at most eps / 2 of itself. The ulp covers the divisor and the
    rounding of `out`.

    Unlike a multiple of plain attention's error, this bound holds however few elements `out` has.
    """
    assert out.shape == exact.shape
    eps = torch.finfo(out.dtype).eps
    allowed = eps * exact.abs() + slack
    if out.dtype == torch.bfloat16:
        allowed = allowed + eps / 2 * magnitudes
    ratios = (out.double() - exact).abs() / allowed
    assert (ratios <= 1).all(), f"the error is {ratios.max():.3g} times the bound"
