#!/usr/bin/env python3
"""`stedit edit` as a Ray job: ray job submit --working-dir . -- jobs/edit.py [ARGUMENTS]"""

import sys

from stedit.cli import main

if __name__ == "__main__":
    main(["edit", *sys.argv[1:]])
