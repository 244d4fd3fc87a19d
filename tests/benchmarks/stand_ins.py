"""Parts that note what they do in one file."""

import os
import threading


def noting(turn, label, diary):
    def note(what):
        with open(diary, "a") as file:
            print(label, what, file=file)

    note("warms")
    turn.wait()
    note("begins")
    turn.record(label=label)
    note("ends")


def failing(turn):
    turn.wait()
    turn.record(kept=1)
    raise ValueError("no luck")


def crashing(turn):
    os._exit(7)


def crowded_once(turn, marker):
    if not marker.exists():
        marker.touch()
        raise RuntimeError("CUDA out of memory")


def stuck(turn):
    threading.Event().wait()
