"""Guards against what f reads from outside its arguments, of which the derivatives know nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._torch.autograd import has_tangent, is_differentiated
from ..._torch.internals import is_transforming
from .jacobian import NonlinearFunction


def refuse_captured_tensors(function: NonlinearFunction, x: Tensor, params: Sequence[Tensor]) -> None:
    if is_transforming():
        is_captured = is_differentiated(function(x, *(param.detach() for param in params)))
    else:
        variable, image = function.recorded(x, params)
        is_captured = has_tangent(image) or (torch.is_grad_enabled() and _has_other_leaves(image, variable))
    if is_captured:
        raise ValueError(
            "f uses a tensor that is being differentiated but is not among the params, so its gradient would be lost. "
            "Pass it in params, or detach it."
        )


def _has_other_leaves(image: Tensor, leaf: Tensor) -> bool:
    waiting, seen = [image.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if getattr(node, "variable", leaf) is not leaf:
                return True
            seen.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
    return False


class Fingerprint:
    """f at one point. The derivatives call f again, later, and autograd cannot know if a variable that it reads has
    changed by then. The point is beside the root, where f is more than rounding, and no param is zero there."""

    def __init__(self, function: NonlinearFunction, x: Tensor, params: Sequence[Tensor]) -> None:
        self._function, self._point = function, (x.clone(), *params)
        self._image = self._evaluate()

    def _evaluate(self) -> Tensor:
        x, *params = (_moved(t) if t.is_floating_point() or t.is_complex() else t for t in self._point)
        return self._function.value(x, params)

    def verify(self) -> None:
        size = self._image.abs()
        allowed = torch.finfo(size.dtype).eps ** 0.4 * (size + size.nanmedian())
        if ((self._evaluate() - self._image).abs() > allowed).any():
            raise RuntimeError(
                "f has changed since its root was found, so the gradient would be wrong. It reads a variable that was "
                "reassigned or modified in place, such as a loop variable: pass that in params."
            )


def _moved(tensor: Tensor) -> Tensor:
    """Scaling keeps signs and symmetries, which f may need."""
    return 0.9 * tensor if tensor.any() else tensor + 0.1
