import os
import signal

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before ONNX Runtime is imported.
for inherited in ("VNPU_SLICE", "VNPU_STATE_DIR", "VNPU_SYSFS_ROOT", "LIBVIRT_DEFAULT_URI"):
    os.environ.pop(inherited, None)
os.environ["VNPU_SETTINGS"] = os.devnull
# A shell's background job ignores SIGINT, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

from tests.support.machine import sandboxed_host  # noqa: E402
from tests.support.rig import Rig  # noqa: E402
from vnpu.linux.machine import find_layout  # noqa: E402
from vnpu.tools.images import ensure  # noqa: E402

# Each tier's marker, with the seconds that one of its tests may take. A test that has none of them is `quick`.
TIERS = {"demo": 900, "guest": 900, "vm": 900, "fleet": 900, "kvm": 3600, "long": 120, "vfio_user": 120, "gpu": 120}
TIERS |= {"shims": 600, "libraries": 900, "migration": 1800}
collect_ignore = ["lab/inside"]  # They run in the lab's VM.

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=2000)
settings.load_profile("quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        limits = [seconds for tier, seconds in TIERS.items() if item.get_closest_marker(tier)]
        if not limits:
            item.add_marker("quick")
        elif item.get_closest_marker("timeout") is None:
            item.add_marker(pytest.mark.timeout(max(limits)))
    yield  # -m chooses among them, and they are shuffled.
    # Shared guests run until the session ends, and would take a CPU from any guest booted after them.
    items.sort(key=lambda item: bool(item.get_closest_marker("guest")) or "vms" in item.fixturenames)
    items.sort(key=lambda item: item.get_closest_marker("last") is not None)


@pytest.fixture(scope="session")
def images():
    return ensure(find_layout().cache, print)


@pytest.fixture
def host():
    """A state folder of its own, checked for leaks afterwards."""
    with sandboxed_host() as item:
        yield item


@pytest.fixture(scope="module")
def shared_host():
    with sandboxed_host() as item:
        yield item


@pytest.fixture(autouse=True)
def shared_host_as_it_was(request):
    """Fails the test that leaves a shared host changed, rather than one that happens to come after it."""
    if "shared_host" not in request.fixturenames:
        yield
        return
    shared = request.getfixturevalue("shared_host")
    before = shared.records()
    yield
    assert shared.records() == before


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """A host with a fake kernel, to which a test adds cards."""
    made = Rig(tmp_path, monkeypatch)
    yield made
    made.clean_up()
