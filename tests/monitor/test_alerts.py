"""Alerts: their rules, and whom they reach."""

import contextlib
import http.server
import json
import threading

import pytest
import yaml

from tests.support import models
from tests.support.machine import eventually, kill
from tests.support.monitoring import running
from vnpu.config.settings_file import load_settings
from vnpu.monitor import alerts, delivery
from vnpu.monitor.figures import Period, SliceFigures
from vnpu.runtime import slice_info
from vnpu.types.alerts import Receiver
from vnpu.types.codec import to_plain
from vnpu.types.errors import BadInput
from vnpu.wire import control


@contextlib.contextmanager
def webhook(*statuses):
    """Yields its URL and what it has accepted. It first answers with these statuses."""
    received, answers = [], list(statuses)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["Content-Length"])), answers.pop(0) if answers else 204
            received.extend([json.loads(body)] * (status == 204))
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret", received
        server.shutdown()


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")


def settings(folder, **content):
    (folder / "settings.yaml").write_text(yaml.safe_dump(content))
    return folder / "settings.yaml"


def report(**figures):
    row = {"kind": "slice", "name": "web-1", "card": "npu0", "owner": "vm/a", "problem": None}
    row |= {"state": "available", "promised_share": 10, "parent": None}
    return Period(0, 1, None, [], [SliceFigures(**row | figures)])


def test_a_killed_worker_alerts_its_own_slices_owner_and_nobody_else(host):
    host.card(mine=(25, "128MiB"), neighbour=(25, "128MiB"))
    sessions = [host.session(name, models.NEGATE) for name in ("mine", "neighbour")]
    worker, told = host.usage("mine")["worker_pid"], host.folder / "told"

    def tenants_alerts(name):
        return slice_info(str(host.socket(name)))["faults"]["alerts"]

    with webhook() as (my_url, mine), webhook() as (their_url, theirs):
        receivers = [{"slice": "mine", "webhook": my_url}, {"slice": "neighbour", "webhook": their_url}]
        receivers.append({"alert": "worker-*", "command": ["tee", "-a", str(told)]})
        rules = [{"name": "open", "slice": "mine", "figure": "sessions", "above": 0}]
        with running(
            host, "--settings", settings(host.folder, alerts=rules, receivers=receivers), "watch", "--interval", 1
        ):
            eventually(lambda: tenants_alerts("mine") == ["open"])
            kill(worker)
            eventually(lambda: tenants_alerts("mine") == ["worker-failed"])
            assert tenants_alerts("neighbour") == []
            eventually(lambda: len(mine) == 4 and len(told.read_text().splitlines()) == 2)
    failed = [row for row in mine if row["alert"] == "worker-failed"]
    assert [(row["state"], row["slice"], row["value"]) for row in failed] == [
        ("firing", "mine", 1),
        ("resolved", "mine", 1),
    ]
    assert "killed by signal 9" in failed[0]["message"] and theirs == []
    assert list(map(json.loads, told.read_text().splitlines())) == failed
    logged = [(row["event"], row["level"]) for row in host.json("logs", "--about", "mine", "--grep", "worker")]
    assert {("worker-failed", "error"), ("alert-firing", "event"), ("alert-resolved", "event")} <= set(logged)
    for session in sessions:
        models.assert_works(session)
    control.call(host.layout.card_folder("npu0"), "set_alerts", alerts={"mine": ["stale"]}, seconds=0)
    assert tenants_alerts("mine") == []


def test_a_threshold_must_hold_for_its_time_and_fires_once(tmp_path):
    rule = {"name": "slow", "figure": "latency_p99_seconds", "above": 0.2, "for": 60, "slice": "web-*"}
    rules, judge = alerts.in_force(load_settings(settings(tmp_path, alerts=[rule])).alerts), alerts.Alerts()
    latencies = [0.3, 0.3, 0.1, 0.3, 0.3, 0.3, 0.3, None]
    news = [judge.judge(rules, report(latency_p99_seconds=item), 30 * step) for step, item in enumerate(latencies)]
    assert [[item.state for item in own] for own in news] == [[], [], [], [], [], ["firing"], [], ["resolved"]]
    assert list(alerts.findings(rules, report(name="db", latency_p99_seconds=9))) == []


def test_a_users_check_and_changes_to_built_in_rules(tmp_path):
    (tmp_path / "checks.py").write_text(
        "def idle(row):\n    return 'nobody uses it.' if row['sessions'] == 0 else None\n"
    )
    own = [{"name": "idle", "check": "checks.py:idle"}, {"name": "big", "figure": "memory_used", "above": "1GiB"}]
    own += [{"name": "worker-failed", "above": 2}, {"name": "unavailable", "enabled": False}]
    rules = alerts.in_force(load_settings(settings(tmp_path, alerts=own)).alerts)

    def said(**figures):
        return [item.message for _, item in alerts.findings(rules, report(**figures))]

    assert said(sessions=1, new_worker_failures=2, problem="Gone.", memory_used=1 << 30) == []
    assert len(said(sessions=1, new_worker_failures=3, memory_used=(1 << 30) + 1)) == 2
    assert said(sessions=0) == ["The slice 'web-1': nobody uses it."]
    assert said() == ["The slice 'web-1': its check failed with KeyError('sessions')."]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ({"alerts": [{"name": "x", "figure": "latency", "above": 1}]}, "is not one of utilization"),
        ({"alerts": [{"name": "x", "figure": "offset"}]}, "needs a `figure` with `above`"),
        ({"alerts": [{"name": "unavailable", "above": 1}]}, "needs a `figure` with `above`"),
        ({"alerts": [{"name": "x", "figure": "offset", "above": "nan"}]}, "is not a number"),
        ({"alerts": [{"name": "x", "figure": "run_seconds", "above": "5m"}]}, "with no unit"),
        ({"alerts": [{"name": "too-hot"}, {"name": "too-hot"}]}, "is repeated"),
        ({"alerts": [{"name": "x", "check": "missing.py:f"}]}, "Cannot load"),
        ({"receivers": [{"owner": "vm/a"}]}, "`command` or a `webhook`"),
        ({"receivers": [{"command": "mail root"}]}, "as a list"),
        ({"receivers": [{"webhook": "file:///x"}]}, "will not do here"),
    ],
)
def test_bad_settings_are_refused_with_their_line(tmp_path, content, said):
    with pytest.raises(BadInput, match=rf"settings.yaml, line \d+: .*{said}"):
        load_settings(settings(tmp_path, **content))


def test_a_failing_receiver_is_reported_and_keeps_no_other_from_hearing():
    news = [alerts.Alert.firing("x", 0, report().slices[0], None, "")]
    with webhook(503) as (flaky, heard), webhook(302, 302, 302) as (moved, unheard):
        receivers = [Receiver(("false",)), Receiver(webhook=moved), Receiver(webhook=flaky, match={"owner": "vm/a"})]
        problems = sorted(delivery.deliver([*receivers, Receiver(("false",), match={"owner": "vm/b"})], news))
    assert (heard, unheard) == (to_plain(news), [])
    assert len(problems) == 2 and "127.0.0.1: HTTP Error 302" in problems[0] and "secret" not in problems[0]
    assert "false: it exited with 1" in problems[1]


def test_alert_test_and_alert_list(rig):
    rig.ascend().chips[0].health = "Critical"
    file = settings(rig.folder, receivers=[{"slice": "none", "command": ["tee", str(rig.folder / "told")]}])
    rig.run("--settings", file, "alert-test")
    assert json.loads((rig.folder / "told").read_text())["alert"] == "test"
    true_of = {row["name"]: row["true_of"] for row in rig.json("alert-list", "--interval", 0.1)}
    assert (true_of["unavailable"], true_of["too-hot"]) == (["pci_0000_01_00_0"], [])
