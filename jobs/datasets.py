#!/usr/bin/env python3
"""`stedit datasets` for `ray job submit`. It takes the same arguments."""

import sys

from stedit.cli import main

if __name__ == "__main__":
    main(["datasets", *sys.argv[1:]])
