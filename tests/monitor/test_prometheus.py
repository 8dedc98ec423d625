"""A real Prometheus scrapes a card, and runs the shipped rules and the dashboard's queries."""

import contextlib
import json
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.support.machine import CHECKOUT, eventually, kill
from tests.support.monitoring import busy, running, spinners

pytestmark = pytest.mark.long
FOLDER = CHECKOUT / "monitoring"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """Unpacked, since installing the package would start a server."""
    folder = tmp_path_factory.mktemp("prometheus")
    subprocess.run("apt-get download -qq prometheus && dpkg-deb -x *.deb .", shell=True, cwd=folder, check=True)
    return folder / "usr/bin"


@contextlib.contextmanager
def prometheus(programs, folder, target):
    """Yields a function that answers a query."""
    job = {"job_name": "vnpu", "static_configs": [{"targets": [target]}]}
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [job]}
    (folder / "prometheus.yml").write_text(
        yaml.safe_dump(config | {"rule_files": [f"{FOLDER}/prometheus-alerts.yaml"]})
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def ask(query):
        url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
        with (
            contextlib.suppress(OSError),
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply,
        ):
            return [row["metric"] for row in json.load(reply)["data"]["result"]]

    options = f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={folder}/data"
    with subprocess.Popen([programs / "prometheus", *options, f"--web.listen-address={address}"]) as server:
        try:
            yield ask
        finally:
            server.terminate()


@pytest.mark.timeout(300)
def test_every_panel_has_data_and_a_killed_worker_fires_its_rule(host, programs):
    host.card(a=(25, "128MiB"), b=(25, "128MiB"))
    panels = json.loads((FOLDER / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"] if "temperature" not in target["expr"]]
    with (
        running(host, "metrics", "--listen", 0) as served,
        prometheus(programs, host.folder, served.stdout.readline().split("/")[2]) as ask,
    ):
        with busy(*spinners(host, "a", "b")):
            for query in queries:
                query = query.replace("$host", ".*").replace("$card", "npu0").replace("$__rate_interval", "10s")
                eventually(lambda query=query: ask(query), 60)
            text = host.run("metrics").stdout
        assert ask('ALERTS{alertstate="firing"}') == []
        kill(host.usage("a")["worker_pid"])
        (alert,) = eventually(lambda: ask('ALERTS{alertstate="firing"}'))
    assert (alert["alertname"], alert["slice"], alert["card"]) == ("VnpuWorkerFailed", "a", "npu0")
    subprocess.run([programs / "promtool", "check", "metrics"], input=text, text=True, check=True)
