"""A subject for the limits command, with every kind of fault."""

import os
import time
from functools import partial

from ci.limits.subject import MIB, Case, Subject

WAYS = ("accepts", "mumbles", "crashes", "spins", "grows", "spoils", "refuses")


class Careless(Subject):
    title = "careless"
    cases = tuple(Case(way, "too long", partial(dict, way=way)) for way in WAYS)
    spoilt = False

    def prepare(self, way):
        return partial(self._feed, way)

    def sample(self):
        return self.spoilt

    def _feed(self, way):
        if way == "crashes":
            os._exit(1)
        while way == "spins":
            pass
        if way == "grows":
            self.held = b"a" * 64 * MIB
            time.sleep(600)
        self.spoilt = way == "spoils"
        return {"accepts": None, "mumbles": "no"}.get(way, "too long")
