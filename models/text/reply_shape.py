"""What a reply may consist of. The grammar holds the model to it, and the parser relies on that."""

from dataclasses import dataclass
from typing import Literal

from omnihal.models.text.call_formats import CallFormat
from omnihal.models.text.tags import TagIds
from omnihal.models.text.tools import ToolUse

Thought = Literal["none", "optional", "open"]
"""`open` is one that the prompt has begun."""


@dataclass(frozen=True)
class ReplyShape:
    thought: Thought
    tools: ToolUse | None
    form: CallFormat
    tag_ids: TagIds
    has_schema: bool

    @property
    def may_call(self) -> bool:
        return bool(self.tools and self.tools.callable)

    @property
    def banned(self) -> tuple[tuple[int, ...], ...]:
        """After a chat full of calls, a model would make another even with no tool on offer."""
        refused = self.tools and not self.tools.callable
        return ((self.tag_ids[self.form.tag],),) if refused and self.form.tag in self.tag_ids else ()
