#!/usr/bin/env python3
"""`stedit cooldown` as a Ray job: ray job submit --working-dir . -- jobs/cooldown.py [ARGUMENTS]"""

import sys

from stedit.cli import main

if __name__ == "__main__":
    main(["cooldown", *sys.argv[1:]])
