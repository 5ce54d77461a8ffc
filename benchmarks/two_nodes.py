"""Two Ray nodes on one machine that share only an S3 server.

Each has its own network namespace, home directory, temporary directory and shared memory.
"""

import logging
import os
import secrets
import subprocess
import sys
from pathlib import Path

import requests
from moto.server import ThreadedMotoServer

HEAD_ADDRESS = "192.0.2.1"
WORKER_ADDRESS = "192.0.2.2"
UNSHARE_COMMAND = [
    "unshare",
    "--map-root-user",
    "--net",
    "--mount",
    "--pid",
    "--mount-proc",
    "--kill-child",
]
"""Command prefix that isolates a script's network and kills its descendants when it exits."""


def start_nodes(node_directory: str, setup: str = "") -> subprocess.Popen[bytes]:
    """Start both nodes, and return the process whose exit terminates the second node.

    Each node keeps its files under `node_directory`, and first runs the shell script `setup`.
    """
    os.environ |= {
        "HOME": node_directory,
        "TMPDIR": node_directory,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "GLOO_SOCKET_IFNAME": "lan",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": os.environ.get("AWS_SECRET_ACCESS_KEY", "test"),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://{HEAD_ADDRESS}:9000",
        "STEDIT_STORE": "s3://bucket/stedit",
        "WANDB_MODE": "offline",
    }

    def build_script(address: str, role: str) -> str:
        return f"""ip link set lo up; ip link set lan up; ip addr add {address}/24 dev lan
            ip route add default dev lan
            mount -t tmpfs none {node_directory}; mount -t tmpfs none /dev/shm
            echo {{}} > {node_directory}/ray_bootstrap_config.yaml
            {setup}
            ray start {role} --node-ip-address={address} \\
                --num-cpus=2 --object-store-memory=300000000"""

    # The second node's PID namespace ends with `cat`. A newline signals that its script is done.
    worker_script = build_script(WORKER_ADDRESS, f"--address={HEAD_ADDRESS}:6379")
    join_script = f"echo; read; ({worker_script}) >&2; echo; exec cat"
    second_node = subprocess.Popen(
        [UNSHARE_COMMAND[0], *UNSHARE_COMMAND[2:], "bash", "-ec", join_script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
    )
    assert second_node.stdin and second_node.stdout and second_node.stdout.readline()
    # Keep the network namespace open: destroying it also removes the head's end of the veth.
    os.open(f"/proc/{second_node.pid}/ns/net", os.O_RDONLY)
    link = f"ip link add lan type veth peer name lan netns {second_node.pid}"
    subprocess.run(["bash", "-ec", f"{link}; {build_script(HEAD_ADDRESS, '--head')}"], check=True)
    second_node.stdin.write(b"\n")
    assert second_node.stdout.readline(), "the second node did not start"
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    ThreadedMotoServer(HEAD_ADDRESS, 9000, verbose=False).start()
    requests.put(f"http://{HEAD_ADDRESS}:9000/bucket", timeout=60).raise_for_status()
    return second_node
