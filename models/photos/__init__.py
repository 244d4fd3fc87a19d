"""Reads a user's photo as a viewer shows it: upright, in sRGB, and over white."""

from omnihal.models.photos.reading import OpenPhoto, Photo

__all__ = ["OpenPhoto", "Photo"]
