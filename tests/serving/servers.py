"""Real servers on loopback, and plain ways to talk to them."""

import contextlib
import http.client
import json
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

from moeforge.runtime import Engine
from moeforge.runtime.backends import load_backend
from moeforge.runtime.bundle import open_bundle
from moeforge.serving.options import Options
from moeforge.serving.server import bind, create_server

PATIENCE = 120  # seconds; only a test that fails waits so long
MOEFORGE = [sys.executable, "-c", "from moeforge.pipeline.cli import main; main()"]
ENDLESS = {"prompt": "a", "max_tokens": 600, "ignore_eos": True}


def until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def events(content):
    *lines, done = content.decode().removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


class Client:
    def __init__(self, port, key=None):
        self.port = port
        self.headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.openai = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key or "none", max_retries=0)

    def open(self, path, body=None, headers=None, method=None):
        """Sends a request, and leaves its answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, content, self.headers | (headers or {}))
        return connection

    def send(self, *arguments, **options):
        with contextlib.closing(self.open(*arguments, **options)) as connection:
            response = connection.getresponse()
            response.content = response.read()
        return response

    def complete(self, **body):
        response = self.send("/v1/completions", body)
        assert response.status == 200, response.content
        return json.loads(response.content)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.send("/metrics").content.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(sample.value for sample in samples if sample.name.endswith(name) and sample.labels == labels)

    def wait_until_idle(self):
        until(lambda: self.metric("open_sequences") == self.metric("rows_in_use") == 0)


class Valve:
    """A backend whose steps a test can hold back."""

    def __init__(self, backend):
        self.rows, self.move_row, self.clear_row = backend.rows, backend.move_row, backend.clear_row
        self.backend = backend
        self.open = threading.Event()
        self.open.set()

    def run(self, step):
        self.open.wait()
        return self.backend.run(step)


@contextlib.contextmanager
def in_a_thread(folder, drain_seconds=1, **options):
    bundle, options = open_bundle(folder), Options(**options)
    valve = Valve(load_backend(bundle, bundle.manifest.recipe.max_batch, threads=1))
    server = create_server(Engine(bundle, valve), options, drain_seconds)
    with bind("127.0.0.1", 0, options) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        client = Client(listener.getsockname()[1], options.api_key)
        client.valve, client.listener, client.server, client.thread = valve, listener, server, thread
        thread.start()
        try:
            yield client
        finally:
            valve.open.set()
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def in_a_process(folder, *flags, key=None, command=MOEFORGE, **popen):
    arguments = [*command, "serve", folder, "--port", "0", *flags]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **popen) as process:
        try:
            client = Client(urlsplit(process.stdout.readline().strip()).port, key)
            client.process = process
            yield client
        finally:
            process.kill()
