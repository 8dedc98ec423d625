"""What `vnpu watch` does: follow the cards, raise alerts, settle moves, and keep Placement up to date."""

import logging
from collections.abc import Callable

from vnpu.fleet.publish import keep_published
from vnpu.libvirt import domains
from vnpu.manager import journeys
from vnpu.manager.target import Target
from vnpu.manager.watch import SliceEvent, Watcher, events
from vnpu.monitor.delivery import Alerter
from vnpu.types.errors import VnpuError


def follow(target: Target, interval: float, tell: Callable[[SliceEvent], None]) -> None:
    domains.check_local(target.uri)
    watcher, alerter = Watcher(tell), Alerter(interval)
    for appeared in events(interval):
        try:
            with target.session() as manager:
                if journeys.unsettled(manager.layout):
                    from vnpu.fleet import migration  # A guest lacks its libraries.

                    migration.settle_all(manager)
                watcher.look(manager, appeared)
                alerter.look(manager)
                keep_published(manager)
        except VnpuError as error:
            logging.getLogger(__name__).warning("%s", error)
