#!/usr/bin/env python3
"""`stedit evaluate` for `ray job submit`. It takes the same arguments."""

import sys

from stedit.cli import main

if __name__ == "__main__":
    main(["evaluate", *sys.argv[1:]])
