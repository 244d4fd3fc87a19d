"""Reports for those who have released weights, or a card that we lack. See docs/porting/compare.md."""
