#!/usr/bin/env python3
"""`stedit quickstart` as a Ray job: ray job submit --working-dir . -- jobs/quickstart.py [ARGUMENTS]"""

import sys

from stedit.cli import main

if __name__ == "__main__":
    main(["quickstart", *sys.argv[1:]])
