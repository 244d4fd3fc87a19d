"""Which ranks work together. Neighbours share a layer, so that the busiest groups lie on one machine."""

from enum import IntEnum

from omnihal.runtime.settings import Settings


class Grouping(IntEnum):
    """Each divides all the ranks into groups."""

    SHARDS = 0
    BRANCHES = 1
    EVEN_STAGES = 2
    """Pairs that hand activations from pipeline stage 0 to 1, from 2 to 3, and so on."""
    ODD_STAGES = 3


def partition(settings: Settings, grouping: Grouping) -> list[range]:
    """Its groups of more than one rank."""
    everyone, shards = range(settings.ranks), settings.shards
    if grouping is Grouping.SHARDS:
        groups = [everyone[first : first + shards] for first in everyone[::shards]]
    elif grouping is Grouping.BRANCHES:
        groups = [everyone[first::shards][: settings.cfg_parallel] for first in range(shards)]
    else:
        stages = range(grouping - Grouping.EVEN_STAGES, settings.pipeline_parallel - 1, 2)
        groups = [everyone[stage * shards + at :: shards][:2] for stage in stages for at in range(shards)]
    return [group for group in groups if len(group) > 1]
