#!/usr/bin/env python3
"""`stedit prepare` as a Ray job: ray job submit --working-dir . -- jobs/prepare.py [ARGUMENTS]"""

import sys

from stedit.cli import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
