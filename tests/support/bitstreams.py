"""Bitstreams for a made-up FPGA, whose bits begin with the id that the region then shows."""

import json
import uuid

INTERFACE, BLANK = "69528db6eb31577a8c3668f9faa081f6", "d8424dc4a4a3c413f89e433683f9040b"


def write(path, afu, interface=INTERFACE, **more):
    cluster = {"name": path.stem, "total-contexts": 1, "accelerator-type-uuid": str(uuid.UUID(afu))}
    image = {"interface-uuid": str(uuid.UUID(interface)), "accelerator-clusters": [cluster], **more}
    metadata = json.dumps({"version": 1, "afu-image": image}).encode()
    path.write_bytes(b"XeonFPGA\xb7GBSv001" + len(metadata).to_bytes(4, "little") + metadata + bytes.fromhex(afu) * 4)
    return path
