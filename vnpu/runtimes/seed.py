"""The disk from which cloud-init's NoCloud source reads a VM's name, keys and user data."""

import base64
import json
from pathlib import Path

from vnpu.host import tools
from vnpu.model.plan import Args
from vnpu.model.vm_files import INSTALL_PACKAGE

# Vendor data, so that the user's own reaches cloud-init untouched, and runs after this.
_VENDOR_DATA = f"""#!/bin/sh{INSTALL_PACKAGE}
systemctl daemon-reload
systemctl start --no-block vnpu-channel.service
vnpu agent-start
"""


def write(seed: Args, installs_vnpu: bool, scratch: Path) -> Path:
    folder = scratch / "seed"
    folder.mkdir()
    host_name = seed["name"].replace("_", "-")
    about = {"instance-id": seed["uuid"], "local-hostname": host_name, "public-keys": seed["ssh_keys"]}
    (folder / "meta-data").write_text(json.dumps(about))
    (folder / "user-data").write_bytes(base64.b64decode(seed["user_data"]))
    if installs_vnpu:
        (folder / "vendor-data").write_text(_VENDOR_DATA)
    options = ("-as", "mkisofs", "-quiet", "-volid", "cidata", "-joliet", "-rock")
    tools.run("xorriso", *options, "-output", scratch / "seed.iso", folder)
    return scratch / "seed.iso"
