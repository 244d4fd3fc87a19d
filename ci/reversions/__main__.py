"""Takes each fix of a known kind of fault out of a copy of the checkout, and requires its test to fail."""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ci import ROOT
from ci.reversions.checkout import Checkout, Verdict
from ci.reversions.fix import Fix
from ci.reversions.fixes import FIXES
from ci.reversions.kinds import KINDS


def passes_as_it_is(checkout: Checkout, fixes: Sequence[Fix]) -> bool:
    for flags in sorted({fix.flags for fix in fixes}):
        verdict = checkout.test(sorted({fix.test for fix in fixes if fix.flags == flags}), flags)
        if verdict is not Verdict.PASSED:
            print(f"{checkout.output}\nWith every fix in place, the tests {verdict.value}.")
            return False
    return True


def is_caught(checkout: Checkout, fix: Fix, verbose: bool) -> bool:
    with checkout.without(fix):
        verdict = checkout.test([fix.test], fix.flags)
    caught = verdict is Verdict.FAILED
    outcome = "caught" if caught else f"NOT CAUGHT: {fix.test} {verdict.value}"
    print(f"{fix.kind:2} {KINDS[fix.kind]}: {fix.name}: {outcome}", flush=True)
    if verbose or verdict is Verdict.BROKEN:
        print(checkout.output)
    return caught


def main(arguments: Sequence[str] | None = None, known: Sequence[Fix] = FIXES, root: Path = ROOT) -> int:
    parser = argparse.ArgumentParser(prog="python -m ci.reversions", description=__doc__)
    parser.add_argument("kinds", nargs="*", type=int, help="only these kinds (default: all)")
    parser.add_argument("--name", default="", help="only the fixes whose names hold this text")
    parser.add_argument("--list", action="store_true", help="show the fixes and their tests")
    parser.add_argument("--verbose", "-v", action="store_true", help="show how each test fails")
    options = parser.parse_args(arguments)
    fixes = [fix for fix in known if fix.kind in (options.kinds or KINDS) and options.name in fix.name]
    if not fixes:
        parser.error("no fix matches; --list shows them all")
    if options.list:
        for fix in fixes:
            print(f"{fix.kind:2} {KINDS[fix.kind]}: {fix.name}\n       {fix.test} {fix.flags}".rstrip())
        return 0
    with tempfile.TemporaryDirectory() as folder:
        checkout = Checkout(root, Path(folder, "checkout"))
        if not passes_as_it_is(checkout, fixes):
            return 1
        caught = sum(is_caught(checkout, fix, options.verbose) for fix in fixes)
    print(f"\n{caught} of {len(fixes)} reverted fixes were caught, in {len({f.kind for f in fixes})} kinds.")
    return 0 if caught == len(fixes) else 1


if __name__ == "__main__":
    sys.exit(main())
