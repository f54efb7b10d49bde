"""The command line against a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.tiny_models import save

COMMIT = "c0ffee" + "0" * 34


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if path.startswith("/api/models/owner/model"):
            files = [{"rfilename": name, "size": len(data)} for name, data in self.server.files.items()]
            self.reply(200, json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": files}).encode())
        elif (name := path.removeprefix(f"/owner/model/resolve/{COMMIT}/")) in self.server.files:
            self.server.asked_for.add(name)
            self.reply(200, self.server.files[name], cut_short=name in self.server.breaking)
        else:
            self.reply(404, b"{}")

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, cut_short=False):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut_short else body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.files, self.asked_for, self.breaking = folder, {}, set(), set()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()

    def moeforge(self, *arguments):
        """In a process of its own, since the Hub client reads its address when it is imported."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.folder / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        command = [sys.executable, "-c", "from moeforge.pipeline.cli import main; main()", *arguments]
        return subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, check=False)


@pytest.fixture
def hub(tmp_path):
    server = Hub(tmp_path)
    yield server
    server.close()


def test_only_the_needed_files_are_downloaded_and_they_then_serve_offline(hub, olmoe, tmp_path):
    source = save(olmoe.model, tmp_path / "source", max_shard_size="300KB")
    needed = {file.name: file.read_bytes() for file in source.iterdir()}
    unneeded = ["pytorch_model.bin", "consolidated.safetensors", "modeling.py", "onnx/model.onnx"]
    hub.files = needed | dict.fromkeys(unneeded, b"unneeded")

    online = hub.moeforge("build", "owner/model", "--target", "cpu")
    assert online.returncode == 0, online.stderr
    assert hub.asked_for == needed.keys()

    hub.close()
    offline = hub.moeforge("build", "owner/model", "--target", "cpu")
    assert (offline.returncode, offline.stdout) == (0, online.stdout)
    assert "Tracing" not in offline.stderr


def test_an_unsupported_architecture_is_refused_before_its_weights_are_downloaded(hub):
    hub.files = {"config.json": b'{"model_type": "gpt2"}', "model.safetensors": b"large"}
    result = hub.moeforge("build", "owner/model", "--target", "cpu")
    assert result.returncode == 2
    assert 'model type "gpt2" is not supported' in result.stderr.splitlines()[-1]
    assert hub.asked_for == {"config.json"}


def test_a_mistyped_id_gets_one_message(hub):
    result = hub.moeforge("build", "owner/modle")
    (message,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "no such model" in message


def test_an_unreachable_hub_gets_one_message_even_if_the_config_was_downloaded(hub, olmoe):
    hub.files = {file.name: file.read_bytes() for file in olmoe.source.iterdir()}
    assert hub.moeforge("inspect", "owner/model").returncode == 0
    assert hub.asked_for == {"config.json"}
    hub.close()
    result = hub.moeforge("build", "owner/model")
    (message,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert "Check the connection" in message


def test_a_download_that_breaks_off_publishes_nothing_and_the_next_build_recovers(hub, olmoe, tmp_path):
    hub.files = {file.name: file.read_bytes() for file in olmoe.source.iterdir()}
    hub.breaking = {"model.safetensors"}
    broken = hub.moeforge("build", "owner/model", "--target", "cpu")
    assert broken.returncode == 2
    assert "Check the connection" in broken.stderr.splitlines()[-1]
    assert not list((tmp_path / "bundles").iterdir())

    hub.breaking = set()
    assert hub.moeforge("build", "owner/model", "--target", "cpu").returncode == 0
    assert not list((tmp_path / "hf").rglob("*.incomplete"))
