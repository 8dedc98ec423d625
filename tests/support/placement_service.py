"""A real OpenStack Placement on SQLite, on one of the test hosts. Run as a program, this file serves it."""

import json
import sys
from pathlib import Path

PORT = 8778
_CONFIGURATION = """
[api]
auth_strategy = noauth2
[placement_database]
connection = sqlite:///{folder}/placement.db
sqlite_synchronous = false
sync_on_startup = true
"""
# Asked without vnpu's own client, so that a fault in that cannot hide itself.
_USAGE = """
import json, sys, urllib.request
def get(path):
    headers = {"X-Auth-Token": "admin", "OpenStack-API-Version": "placement 1.36"}
    return json.load(urllib.request.urlopen(urllib.request.Request(sys.argv[1] + path, headers=headers), None, 60))
found = {}
for provider in get("/resource_providers")["resource_providers"]:
    path = "/resource_providers/" + provider["uuid"]
    found[provider["name"]] = {part: get(f"{path}/{part}")[part] for part in ("inventories", "usages", "allocations")}
print(json.dumps(found))
"""


class Service:
    def __init__(self, host):
        self._host, self.url = host, f"http://{host.address}:{PORT}"
        (host.folder / "placement.conf").write_text(_CONFIGURATION.format(folder=host.folder))
        self.start()

    def start(self):
        python, log = Path(sys.prefix, "fleet/bin/python"), self._host.folder / "placement.log"
        with log.open("a") as errors:
            self._process = self._host.start(
                python, "-I", __file__, self._host.folder, self._host.address, stderr=errors
            )
        self._pid = self._process.stdout.readline().strip()
        assert self._pid, log.read_text()

    def stop(self):
        self._host.sh(f"kill {self._pid}")
        self._process.communicate()

    def providers(self):
        """By name: their inventories, usages and allocations."""
        return json.loads(self._host.call(sys.executable, "-c", _USAGE, self.url).stdout)

    def used(self):
        found = {name: {key: n for key, n in row["usages"].items() if n} for name, row in self.providers().items()}
        return {name: usages for name, usages in found.items() if usages}


if __name__ == "__main__":
    import os
    from wsgiref.simple_server import WSGIServer, make_server

    os.environ["OS_PLACEMENT_CONFIG_DIR"], address = sys.argv[1:]
    del sys.argv[1:]
    told = os.dup(1)
    os.dup2(2, 1)  # Its log would fill a pipe that nobody reads.
    from placement.wsgi.api import application

    WSGIServer.request_queue_size = 128
    server = make_server(address, PORT, application)
    os.write(told, f"{os.getpid()}\n".encode())
    server.serve_forever()
