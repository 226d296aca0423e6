"""Isolation of the tests from the real Hub, the user's token and caches, and all remote hosts."""

import atexit
import os
import shutil
import socket
import sys
import tempfile


def isolate_from_network():
    home_directory = tempfile.mkdtemp(prefix="kcur-tests-")
    atexit.register(shutil.rmtree, home_directory, ignore_errors=True)
    # A socket that is bound but not listening reserves a port that refuses every connection.
    reserved_socket = socket.socket()
    reserved_socket.bind(("127.0.0.1", 0))
    atexit.register(reserved_socket.close)
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        del os.environ[name]
    os.environ.update(
        HF_ENDPOINT=f"http://127.0.0.1:{reserved_socket.getsockname()[1]}",
        HF_HOME=home_directory,
        KCUR_CACHE=f"{home_directory}/kcur",
        HF_HUB_DISABLE_XET="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
    )
    sys.addaudithook(_reject_remote_hosts)


def _reject_remote_hosts(event, args):
    if event == "socket.getaddrinfo":
        host = args[0]
    elif event == "socket.connect" and isinstance(args[1], tuple):
        host = args[1][0]
    else:
        return
    if host not in ("127.0.0.1", "localhost", "::1", None):
        raise RuntimeError(f"a test tried to connect to the remote host {host}")
