"""Audit hook that blocks and records non-loopback traffic in a test cluster's Python processes."""

import os
import sys

_LOCAL_HOSTS = (None, "", "localhost", "127.0.0.1", "::1")


def _block_remote_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in _LOCAL_HOSTS:
        with open(os.environ["BLOCKED_HOSTS_FILE"], "a") as file:  # noqa: PTH123
            print(host, sys.argv[0], file=file)
        raise ConnectionRefusedError(host)


sys.addaudithook(_block_remote_hosts)
