"""The disk from which cloud-init's NoCloud source reads a VM's name, keys, interfaces and user data."""

import base64
import json
import re
from pathlib import Path

from vnpu.linux import tools
from vnpu.types.frozen import frozen
from vnpu.types.spec import CloudInit
from vnpu.types.vm_files import INSTALL_PACKAGE
from vnpu.wire.documents import Document

# Lines on the guest's console.
FAILURE = re.compile(r"vnpu was not installed: (.*)\n")
FINISHED = re.compile(r"Cloud-init v\. \S+ finished at ")
# Vendor data, so that the user's own reaches cloud-init untouched, and its commands run after this.
VENDOR_DATA = f"""#!/bin/sh
said=$(exec 2>&1{INSTALL_PACKAGE})
if [ $? != 0 ]; then
    echo "vnpu was not installed:" $said | tee /dev/console
    exit 1
fi
systemctl daemon-reload
systemctl start --no-block vnpu-channel.service
# If the user data has just installed it, nothing else starts it before the next boot.
systemctl start --no-block qemu-guest-agent.service 2> /dev/null
systemctl start vnpu-agent.service
"""


@frozen
class Seed:
    name: str
    uuid: str
    macs: tuple[str, ...]
    cloud_init: CloudInit

    def write(self, installs_vnpu: bool, scratch: Path) -> Path:
        folder = scratch / "seed"
        folder.mkdir()
        host_name = self.name.replace("_", "-")
        about = {"instance-id": self.uuid, "local-hostname": host_name, "public-keys": self.cloud_init.ssh_keys}
        (folder / "meta-data").write_text(json.dumps(about, ensure_ascii=False), encoding="utf-8")
        (folder / "user-data").write_bytes(base64.b64decode(self.cloud_init.user_data))
        if self.macs:
            (folder / "network-config").write_text(json.dumps(_network_config(self.macs)))
        if installs_vnpu:
            (folder / "vendor-data").write_text(VENDOR_DATA)
        options = ("-as", "mkisofs", "-quiet", "-volid", "cidata", "-joliet", "-rock")
        tools.run("xorriso", *options, "-output", scratch / "seed.iso", folder)
        return scratch / "seed.iso"


def _network_config(macs: tuple[str, ...]) -> Document:
    """Left alone, cloud-init brings up one interface. The first has the default route, and only it holds up a boot."""
    interfaces = {
        f"eth{number}": {"match": {"macaddress": mac}, "set-name": f"eth{number}", "dhcp4": True}
        | ({"optional": True, "dhcp4-overrides": {"route-metric": 200 + number}} if number else {})
        for number, mac in enumerate(macs)
    }
    return {"version": 2, "ethernets": interfaces}
