"""`python -m ci.boundary [ROOT]` prints each violation, and fails if there is one."""

import sys
from pathlib import Path

from ci import ROOT
from ci.boundary import check_source, sources


def main(root: Path) -> int:
    paths = list(sources(root))
    found = [v for path in paths for v in check_source(path, (root / path).read_text(encoding="utf-8"))]
    for violation in found:
        print(violation)
    print(f"boundary: {len(found)} violations in {len(paths)} files")
    return 1 if found or not paths else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]) if sys.argv[1:] else ROOT))
