"""Whether this machine has what a job needs. If not, prints why and exits with `ABSENT`."""

import argparse
import shutil
import sys

ABSENT = 77
"""Unlike a crash's status, so that broken code fails its job instead of excusing it."""


def _platform_obstacle(name: str, simulate: bool) -> str | None:
    from omnihal.platforms.registry import find_plugin, probe

    find_plugin(name)  # `probe` would report a module that does not import as absent hardware.
    verdict = probe(name, simulate)
    return None if verdict.usable else verdict.reason


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("platform", "program", "system"))
    parser.add_argument("name")
    parser.add_argument("--simulate", action="store_true")
    arguments = parser.parse_args()
    if arguments.kind == "platform":
        obstacle = _platform_obstacle(arguments.name, arguments.simulate)
    elif arguments.kind == "system":
        obstacle = None if sys.platform == arguments.name else f"needs {arguments.name}"
    else:
        obstacle = None if shutil.which(arguments.name) else f"{arguments.name} is not installed"
    if obstacle is not None:
        print(obstacle)
        sys.exit(ABSENT)


if __name__ == "__main__":
    main()
