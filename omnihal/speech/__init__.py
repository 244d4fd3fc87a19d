"""The speech calls: splitting a text into parts, reference clips, and saved voices."""
