"""The kernel's own DFL drivers, on a card that the lab's host plays."""

from pathlib import Path

import bitstreams
import pytest
from lab import eventually, report, shell, spec, vnpu

CARD, FIRST, SECOND = "0000:00:09.0", "1" * 32, "2" * 32
pytestmark = pytest.mark.usefixtures("as_it_was")


def afus():
    """As the kernel reads them from the card."""
    return [Path(f"/sys/bus/platform/devices/dfl-port.{port}/afu_id").read_text().strip() for port in range(2)]


def test_regions_are_loaded_one_by_one_given_to_a_container_and_wiped(tmp_path, monkeypatch):
    files = {afu: str(bitstreams.write(tmp_path / f"{afu}.gbs", afu)) for afu in (FIRST, SECOND, bitstreams.BLANK)}
    (tmp_path / "settings.yaml").write_text(f"blank_bitstreams: [{files[bitstreams.BLANK]}]")
    monkeypatch.setenv("VNPU_SETTINGS", str(tmp_path / "settings.yaml"))
    assert [region["interface"] for region in report("card-info", CARD)["regions"]] == [bitstreams.INTERFACE] * 2
    command = [
        "/bin/busybox",
        "sh",
        "-c",
        "exec 3<> /dev/dfl-port.1 && /bin/busybox ls /dev && exec /bin/busybox sleep 999",
    ]
    container = {"name": "fpga", "image": "/opt/lab/container", "command": command}
    path = spec({"containers": [container | {"slice": {"card": CARD, "bitstream": files[FIRST]}}]})
    vnpu("apply", path)
    try:
        eventually(lambda: "null" in shell("vnpu container-logs fpga"))
        assert [node for node in shell("vnpu container-logs fpga").split() if "dfl" in node] == ["dfl-port.1"]
        vnpu("slice-create", "other", "--card", CARD, "--bitstream", files[SECOND])
        assert afus() == [SECOND, FIRST]
        assert "is in use" in vnpu("slice-load", "fpga", files[SECOND], status=1).stderr
        vnpu("slice-delete", "other")
        assert afus() == [bitstreams.BLANK, FIRST]
    finally:
        vnpu("delete", path)
    assert afus() == [bitstreams.BLANK] * 2


def test_a_port_is_released_as_for_a_vf_and_taken_back():
    """The card has no VFs, so this goes no further."""
    from vnpu.linux import dfl

    function = Path("/sys/bus/pci/devices", CARD)
    dfl.release(Path("/dev/dfl-fme.0"), 0)
    assert [region.port for region in dfl.regions(function)] == [None, "dfl-port.1"]
    dfl.take_back_ports(Path("/sys"), function)
    dfl.reset(Path("/dev/dfl-port.0"))
    assert [region.port for region in dfl.regions(function)] == ["dfl-port.0", "dfl-port.1"]
