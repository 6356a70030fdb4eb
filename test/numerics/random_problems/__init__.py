"""Makes a valid problem from a seed: its input tensors, and the flags of `attnc run`."""

from .attention import attention
from .draft import Draft
from .gated_delta import gated_delta_rule, gated_delta_scan
from .row_ops import append, merge, quantise

VARIATIONS = 6
SHARES = {attention: 78, gated_delta_rule: 11, gated_delta_scan: 3, merge: 3, append: 3, quantise: 2}


def random_problem(seed, variation, fp8, simulated):
    """`fp8` is the device's type, or None. On a GPU the last variation is large enough to keep the chip busy."""
    draft = Draft(seed, variation, fp8, simulated, large=not simulated and variation == VARIATIONS - 1)
    draft.weighted({op: share for op, share in SHARES.items() if fp8 or op is not quantise})(draft)
    return draft.finish()
