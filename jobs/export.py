#!/usr/bin/env python3
"""`stedit export` for `ray job submit`. It takes the same arguments."""

import sys

from stedit.cli import main

if __name__ == "__main__":
    main(["export", *sys.argv[1:]])
