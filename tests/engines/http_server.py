"""An engine's HTTP server, started by the manual's command on the loopback address."""

import contextlib
import socket
import subprocess
import sys
import time

import requests

_HOST = "127.0.0.1"


@contextlib.contextmanager
def started(module_and_arguments, options, route):
    """Yields a function that posts its keywords to the route, and returns the answer."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    flags = _as_flags(options | {"host": _HOST, "port": port})
    server, address = subprocess.Popen([sys.executable, "-m", *module_and_arguments, *flags]), f"http://{_HOST}:{port}"

    def post(**body):
        reply = requests.post(address + route, json=body)
        assert reply.ok, reply.text
        return reply.json()

    try:
        while not _is_healthy(address):
            assert server.poll() is None, "the server ended"
            time.sleep(1)
        yield post
    finally:
        server.terminate()


def _as_flags(options):
    for name, value in options.items():
        yield "--" + name.replace("_", "-")
        if value is not True:
            yield from map(str, value if isinstance(value, list) else [value])


def _is_healthy(address):
    try:
        return requests.get(address + "/health").ok
    except requests.ConnectionError:
        return False
