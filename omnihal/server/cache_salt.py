"""The fields by which a request names its caller, and the `cache_salt` option that they give."""

import hashlib
import json
from typing import Any

from pydantic import BaseModel


class CallerFields(BaseModel):
    """Requests that differ in any of these share no cached work, so one caller cannot time another's."""

    user: Any = None  # Some clients send a number or an object.
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None

    def salt(self) -> str | None:
        """For the library's `cache_salt`. None if the request names no caller."""
        names = [getattr(self, field) or "" for field in CallerFields.model_fields]
        return hashlib.sha256(json.dumps(names).encode()).hexdigest() if any(names) else None
