#!/usr/bin/env python3
"""`stedit runs` as a Ray job: ray job submit --working-dir . -- jobs/runs.py [ARGUMENTS]"""

import sys

from stedit.cli import main

if __name__ == "__main__":
    main(["runs", *sys.argv[1:]])
