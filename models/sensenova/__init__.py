"""SenseNova-U1, U1.5 and U1.6: one model that reads images, writes text and draws."""

from omnihal.models.sensenova.config import MODEL_TYPE
from omnihal.models.sensenova.processor import ImageProcessor
from omnihal.models.sensenova.sizes import SIZES

__all__ = ["MODEL_TYPE", "SIZES", "ImageProcessor"]
