"""The built-in platforms: one file or folder for each device."""
