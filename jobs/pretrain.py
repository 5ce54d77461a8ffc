#!/usr/bin/env python3
"""`stedit pretrain` as a Ray job: ray job submit --working-dir . -- jobs/pretrain.py [ARGUMENTS]"""

import sys

from stedit.cli import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
