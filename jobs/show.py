#!/usr/bin/env python3
"""`stedit show` for `ray job submit`. It takes the same arguments."""

import sys

from stedit.cli import main

if __name__ == "__main__":
    main(["show", *sys.argv[1:]])
