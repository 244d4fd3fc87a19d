"""A host platform that offers whichever kernels a test hands it."""

from omnihal.platforms import Platform


class Offering(Platform):
    def __init__(self, **kernels):
        super().__init__()
        self._kernels = kernels

    def kernels(self, op):
        return self._kernels.get(op, ())
