"""The mapping between named tensors and the flat vector in which they are sent and averaged."""

import math
from collections.abc import Mapping

lazy from torch import Tensor


class Layout:
    """Assigns each tensor in `shapes` a consecutive slice of a flat vector with `size` entries.

    Matrices are stored transposed, as (inputs, outputs), which is the memory order in which
    batched matrix products yield their gradients.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.shapes = shapes
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, shape in shapes.items():
            self.slices[name] = slice(self.size, self.size + math.prod(shape))
            self.size += math.prod(shape)

    def unpack_tensors(self, flat: Tensor) -> dict[str, Tensor]:
        """Return each named tensor as a view of the (..., size) `flat`, keeping leading axes."""
        leading_shape, views = flat.shape[:-1], {}
        for name, shape in self.shapes.items():
            values = flat[..., self.slices[name]]
            if len(shape) == 2:
                views[name] = values.view(*leading_shape, *reversed(shape)).mT
            else:
                views[name] = values.view((*leading_shape, *shape))
        return views
