"""SenseNova-U1 and U1.5: one model that reads images, writes text and draws."""

from omnihal.models.sensenova.blueprint import MODEL_TYPE
from omnihal.models.sensenova.front_end import ImageFrontEnd
from omnihal.models.sensenova.inputs import MOST_IMAGES, SharedPhoto
from omnihal.models.sensenova.options import ImageOptions
from omnihal.models.sensenova.sizes import SIZES

__all__ = ["MODEL_TYPE", "MOST_IMAGES", "SIZES", "ImageFrontEnd", "ImageOptions", "SharedPhoto"]
