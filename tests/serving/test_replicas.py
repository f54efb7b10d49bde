"""Ray Serve, started as the manual says. Ray probes outside addresses, so it gets none to reach."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
import yaml

from tests.serving.offline import ran_offline
from tests.serving.servers import ENDLESS, Client, events, until

SAMPLE = Path(__file__).parents[2] / "serving" / "ray.yaml"
TOOLS = Path(sys.executable).parent
QUIET_CLUSTER = ["--include-dashboard=false", "--disable-usage-stats", "--node-ip-address=127.0.0.1"]


def replicas():
    """The process ids of the replicas in this namespace."""
    titles = {process.pid: " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"])}
    return {pid for pid, title in titles.items() if title.startswith("ray::ServeReplica")}


def serving(client):
    """The replicas that have generated, each known by when its process started."""
    found = set()
    for _ in range(20):
        with contextlib.suppress(OSError):
            if client.send("/v1/completions", {"prompt": "a"}).status == 200:
                page = dict(line.rsplit(maxsplit=1) for line in client.send("/metrics").content.decode().splitlines())
                if float(page.get("moeforge_generated_tokens_total", 0)):
                    found.add(page["process_start_time_seconds"])
    time.sleep(0.5)
    return found


@pytest.mark.thorough
@pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")
def test_two_replicas_answer_and_a_killed_one_is_replaced(request, tmp_path):
    if ran_offline(request, RAY_USAGE_STATS_ENABLED="0", MOEFORGE_API_KEY="sesame", HOME=str(tmp_path)):
        return
    olmoe, engine = map(request.getfixturevalue, ("olmoe", "engine"))
    config = yaml.safe_load(SAMPLE.read_text())
    config["applications"][0]["args"]["bundle"] = str(olmoe.bundle)
    config["applications"][0]["deployments"][0]["ray_actor_options"]["num_cpus"] = 1
    (tmp_path / "ray.yaml").write_text(yaml.safe_dump(config))
    small = ["--num-cpus=2", "--object-store-memory=100000000"]
    subprocess.run([TOOLS / "ray", "get-auth-token", "--generate"], check=True, stdout=subprocess.DEVNULL)
    subprocess.run([TOOLS / "ray", "start", "--head", *QUIET_CLUSTER, *small], check=True)
    subprocess.run([TOOLS / "serve", "run", "--address=auto", "--non-blocking", tmp_path / "ray.yaml"], check=True)
    client, prompts = Client(8000, "sesame"), [f"Harbour {number}" for number in range(16)]
    expected = [completion.text for completion in engine.generate(prompts, max_new_tokens=16)]

    def streamed(prompt):
        content = client.send("/v1/completions", {"prompt": prompt, "temperature": 0, "stream": True}).content
        return "".join(event["choices"][0]["text"] for event in events(content))

    def answers():
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(streamed, prompts))

    before = until(lambda: len(found := serving(client)) == 2 and found, patience=300)
    assert answers() == expected
    assert Client(8000).send("/v1/completions", {"prompt": "a"}).status == 401

    with contextlib.closing(client.open("/v1/completions", ENDLESS | {"n": 128, "stream": True})) as leaving:
        leaving.getresponse().read(100)
    until(lambda: not any(client.metric("open_sequences") for _ in range(20)))
    assert max(client.metric("generated_tokens_total") for _ in range(20)) < 128 * 600

    victim, _ = replicas()
    os.kill(victim, signal.SIGKILL)
    killed = time.monotonic()
    assert answers() == expected
    after = until(lambda: len(found := serving(client)) == 2 and found, patience=300)
    print(f"Two replicas answered again after {time.monotonic() - killed:.0f} s")
    assert len(after & before) == 1
    assert answers() == expected
