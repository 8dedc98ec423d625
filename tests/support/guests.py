"""A running guest of the test image, as the host reaches it."""

import json
import os

from tests.support.machine import CARD_CPU, affinities, eventually
from tests.support.workloads import classified


class Guest:
    def __init__(self, host, role):
        self.host, self.name = host, f"vnpu-test-{role}-{os.getpid()}"

    def run(self, *command, status=0):
        return self.host.run("guest-exec", self.name, "--", *command, status=status)

    def sh(self, script, *arguments):
        return self.run("sh", "-c", script, *arguments).stdout

    def json(self, *arguments):
        """A report of the guest's own vnpu."""
        return json.loads(self.run("vnpu", *arguments, "--json").stdout)

    def classify(self, slice_name):
        return classified(self.run("env", f"VNPU_SLICE={slice_name}", "python3", "/job/classify.py").stdout)

    def leases(self, slice_name):
        """What the guest has cut from one of its slices, by the host's record."""
        return self.host.json("slice-info", slice_name)["guest_slices"]

    def wait_until_used(self, slice_name):
        eventually(lambda: self.host.json("slice-info", slice_name)["state"] == "in-use", 120)

    def steady_lines(self):
        """How each call of the container `steady` went."""
        return self.host.run("container-logs", "steady").stdout.splitlines()

    def assert_keeps_off_the_cards_cpu(self):
        assert not any(CARD_CPU in cpus for cpus in affinities(self.name))
