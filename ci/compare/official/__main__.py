import sys

from ci.compare.official import open_model
from ci.compare.side import Side

Side.load(sys.argv[1]).run_cases(open_model)
