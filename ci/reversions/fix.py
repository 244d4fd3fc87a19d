"""A fix, how to take it out, and the test that must notice."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fix:
    kind: int
    """A key of `KINDS`."""
    name: str
    """What the fix does, as in "padding writes to the spare slot"."""
    path: str
    """The source file, from the root."""
    text: str
    """Stands in that file exactly once."""
    without: str
    """What the file would say there without the fix."""
    test: str
    """A pytest node id."""
    flags: str = ""
    """For pytest, as in `--device sim`."""

    def reverted(self, source: str) -> str:
        if (count := source.count(self.text)) != 1:
            raise ValueError(f"{self.path} holds {self.text!r} {count} times; update the fix {self.name!r}")
        return source.replace(self.text, self.without)
