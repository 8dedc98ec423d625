"""Telling of alerts: the log, the receivers that match, and each slice's own tenant."""

import contextlib
import functools
import json
import logging
import subprocess
import time
import urllib.parse
import urllib.request
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from http.client import HTTPException

import tenacity

from vnpu.linux import tools
from vnpu.linux.threads import as_they_end
from vnpu.logs.events import announce
from vnpu.manager.core import Manager
from vnpu.monitor import alerts, figures, sampler
from vnpu.monitor.alerts import Alert
from vnpu.types.alerts import Receiver, matches
from vnpu.types.errors import VnpuError
from vnpu.wire import control

log = logging.getLogger(__name__)
_TIMEOUT = 10.0


class Alerter:
    def __init__(self, interval: float) -> None:
        self._lasts = 3 * interval + 60  # So that a tenant's alerts lapse if nobody is left to resolve them.
        self._alerts = alerts.Alerts()
        self._before: sampler.Sample | None = None

    def look(self, manager: Manager) -> None:
        settings, now = manager.settings(), sampler.take(manager)
        report, self._before = figures.between(self._before or now, now), now
        news = self._alerts.judge(alerts.in_force(settings.alerts), report, now.monotonic)
        for alert in news:
            subject = {key: getattr(alert, key) for key in ("alert", "card", "slice", "owner") if getattr(alert, key)}
            announce(log, f"alert-{alert.state}", f"{alert.alert} is {alert.state}. {alert.message}", **subject)
        self._tell_tenants(manager, now.totals)
        for problem in deliver(settings.receivers, news):
            log.warning("%s", problem)

    def _tell_tenants(self, manager: Manager, cards: Iterable[str]) -> None:
        """Only the names of their own slice's alerts: a value or a message may say something of a neighbour."""
        for card in cards:
            names = defaultdict(list)
            for alert in self._alerts.firing.values():
                if alert.card == card and alert.slice:
                    names[alert.slice].append(alert.alert)
            with contextlib.suppress(VnpuError):
                control.call(manager.layout.card_folder(card), "set_alerts", alerts=names, seconds=self._lasts)


def deliver(receivers: Sequence[Receiver], news: list[Alert]) -> list[str]:
    """Receivers are served side by side, and one that fails costs one wait. Returns a sentence for each failure."""
    jobs = {number: functools.partial(_serve, receiver, news) for number, receiver in enumerate(receivers) if news}
    return [problem for _, outcome in as_they_end(jobs) if (problem := outcome())]


def send_test(receivers: Sequence[Receiver]) -> None:
    """To each, whatever it matches."""
    alert = Alert.firing("test", time.time(), None, None, "This is only a test.")
    if problems := deliver([replace(receiver, match={}) for receiver in receivers], [alert]):
        raise VnpuError("\n".join(problems))


def _serve(receiver: Receiver, news: list[Alert]) -> str | None:
    own = [alert for alert in news if matches(receiver.match, vars(alert))]
    for done, alert in enumerate(own):
        body = json.dumps(vars(alert)).encode() + b"\n"
        try:
            _post(receiver.webhook, body) if receiver.webhook else _run(receiver.command, body)
        except (OSError, ValueError, HTTPException, VnpuError) as error:
            # The rest of a webhook's URL is often its secret.
            name = urllib.parse.urlsplit(receiver.webhook).hostname if receiver.webhook else receiver.command[0]
            return f"{len(own) - done} of {len(own)} alerts did not reach {name}: {error}"
    return None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """urllib would follow one without the body, and call that a success."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


@tenacity.retry(
    stop=tenacity.stop_after_attempt(3) | tenacity.stop_after_delay(_TIMEOUT),
    wait=tenacity.wait_fixed(0.5),
    reraise=True,
)
def _post(url: str, body: bytes) -> None:
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT).close()


def _run(command: Sequence[str], body: bytes) -> None:
    try:
        done = subprocess.run(command, input=body, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, timeout=_TIMEOUT)
    except subprocess.TimeoutExpired:
        raise VnpuError(f"it did not end within {_TIMEOUT:g} s.") from None
    if done.returncode:
        raise VnpuError(f"it exited with {done.returncode}: {tools.last_lines(done.stderr.decode(errors='replace'))}")
