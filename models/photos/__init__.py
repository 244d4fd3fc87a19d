"""Reads a user's photo as a viewer shows it: upright, in sRGB, and over white."""

from omnihal.models.photos.reading import OpenPhoto, Photo
from omnihal.models.photos.shared import MOST_IMAGES, PLACEHOLDER, SharedPhoto

__all__ = ["MOST_IMAGES", "PLACEHOLDER", "OpenPhoto", "Photo", "SharedPhoto"]
