import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.two_nodes import UNSHARE_COMMAND

pytestmark = [pytest.mark.ray, pytest.mark.slow]


def test_paper_recipe_as_jobs_on_two_nodes_that_share_only_s3(base):
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.call(
        [*UNSHARE_COMMAND, "true"]
    ):
        pytest.skip("needs iproute2 and Linux's user namespaces")
    # The path of pytest's temporary directory is too long for a Unix socket.
    with tempfile.TemporaryDirectory() as node_directory:
        command = [
            *UNSHARE_COMMAND,
            sys.executable,
            "-m",
            "tests.distributed.two_nodes",
            node_directory,
            base,
        ]
        assert subprocess.call(command, cwd=Path(__file__).parents[2], timeout=2400) == 0
