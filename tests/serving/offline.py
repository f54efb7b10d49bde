"""Runs things where there is no network but loopback."""

import os
import socket
import subprocess
import sys

import pytest

NO_NETWORK = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def ran_offline(request, **variables):
    """Runs the calling test again in namespaces of its own, whose processes all end with it.

    Returns False to the test that is already inside them.
    """
    if os.environ.get("MOEFORGE_TEST_OFFLINE"):
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        return False
    if sys.platform != "linux" or subprocess.run([*NO_NETWORK, *WITH_LOOPBACK, "true"]).returncode:
        pytest.skip("needs `ip`, and leave to make a network namespace")
    again = [sys.executable, "-m", "pytest", "-qs", "--tb=short", "-m", "thorough", request.node.nodeid]
    environment = os.environ | {"MOEFORGE_TEST_OFFLINE": "1"} | variables
    subprocess.run([*NO_NETWORK, *WITH_LOOPBACK, *again], cwd=request.config.rootpath, env=environment, check=True)
    return True
