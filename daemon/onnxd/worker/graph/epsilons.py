"""onnxscript takes a number up to 1e-8 for zero, and would delete the guard in `log(x + 1e-8)`."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from onnxscript import rewriter
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules.common import _no_op


def _neutral(operator: str, number: int) -> Any:
    """The rule that deletes `operator` if its second operand is exactly `number`."""
    exactly = pattern.Constant(number, rel_tol=0, abs_tol=0)
    return pattern.RewriteRule(lambda op, x: getattr(op, operator)(x, exactly), _no_op.identity)


@contextlib.contextmanager
def keeping_epsilons() -> Iterator[None]:
    """Every call of onnxscript's optimizer belongs in this block."""
    rules = (
        *_neutral("Add", 0).commute(),
        *_neutral("Mul", 1).commute(),
        _neutral("Sub", 0),
        _neutral("Div", 1),
        _no_op.dropout_zero_rule,
        _no_op.dropout_inference_rule,
        *(rule for rule in rewriter._DEFAULT_REWRITE_RULES if rule not in _no_op.rules.rules),
    )
    with mock.patch.object(rewriter, "_DEFAULT_REWRITE_RULES", rules):
        yield
