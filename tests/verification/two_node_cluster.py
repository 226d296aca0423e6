"""Runs `kcur verify --ray` and `kcur grade --ray` on two Ray nodes, and kills one node during each run.

`test_ray_runner` starts this script in new network and PID namespaces, so Ray can reach only loopback.
"""

import fcntl
import socket
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster

SIOCSIFFLAGS = 0x8914
IFF_UP = 1
NODE_OPTIONS = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}


def enable_loopback():
    with socket.socket() as control_socket:
        fcntl.ioctl(control_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def run_with_failing_node(cluster, command, output_path):
    """Add a node, run `command`, and kill the node when `output_path` has three lines."""
    # A separate address prevents the command from attaching to the node that will be killed.
    failing_node = cluster.add_node(**{**NODE_OPTIONS, "node_ip_address": "127.0.0.2"})
    # Ray 2.50 attaches to the address in this file, which each new node overwrites.
    address_file = Path(cluster.head_node.get_session_dir_path(), "node_ip_address.json")
    address_file.write_text('{"node_ip_address": "127.0.0.1"}')
    with subprocess.Popen([*command, "-o", output_path]) as process:
        while not output_path.exists() or output_path.read_bytes().count(b"\n") < 3:
            assert process.poll() is None, "the command ended before the node was killed"
            time.sleep(0.02)
        raylet = psutil.Process(failing_node.all_processes["raylet"][0].process.pid)
        descendants = raylet.children(recursive=True)
        assert any(map(is_fork_server, descendants)), "the node has no fork server"
        for descendant in (raylet, *descendants):
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
    assert process.returncode == 0
    cluster.remove_node(failing_node)


def is_fork_server(process):
    with suppress(psutil.NoSuchProcess):
        return "run_fork_server" in " ".join(process.cmdline())


def main(directory):
    enable_loopback()
    health_check_config = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    cluster = Cluster(
        True,
        head_node_args={**NODE_OPTIONS, "include_dashboard": False, "_system_config": health_check_config},
    )
    kcur_command = [sys.executable, "-m", "kernel_curriculum"]
    options = ["--cpu", "--json", "--ray", cluster.address]
    verify_command = [*kcur_command, "verify", directory / "tasks.jsonl", *options]
    run_with_failing_node(cluster, verify_command, directory / "records.jsonl")
    subprocess.run([*verify_command, "-o", directory / "records.jsonl", "--time"], check=True)
    grade_command = [*kcur_command, "grade", directory / "tasks.jsonl", directory / "samples.jsonl", *options]
    run_with_failing_node(cluster, grade_command, directory / "results.jsonl")
    assert not any(map(is_fork_server, psutil.process_iter())), "a fork server outlived its command"


if __name__ == "__main__":
    main(Path(sys.argv[1]))
