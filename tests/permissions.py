"""A helper that enforces file permissions even when the tests run as root."""

import ctypes
import os
import sys
from contextlib import contextmanager

import pytest

_CAPABILITY_VERSION_3 = 0x20080522


@contextmanager
def enforce_permissions():
    """Drop root's effective capabilities in this thread and in those that it starts."""
    if os.geteuid() != 0:
        yield
        return
    if sys.platform != "linux":
        pytest.skip("root ignores file permissions")
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    capabilities = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable, twice.
    assert libc.capget(header, capabilities) == 0
    effective = capabilities[0]
    capabilities[0] = 0
    assert libc.capset(header, capabilities) == 0
    try:
        yield
    finally:
        capabilities[0] = effective
        assert libc.capset(header, capabilities) == 0
