"""What hosts send each other comes back as it was. The `fleet` tier has real hosts."""

import json

from vnpu.fleet.calls import Answer
from vnpu.types.codec import from_plain, to_plain
from vnpu.types.reports import Change, Outcome


def test_an_answer_keeps_the_settings_in_its_changes():
    settings = {"vcpus": 2, "image": None, "slices": ["a"]}
    sent = Answer(Outcome(True, (Change("update", "vm", "web", None, settings),)))
    received = from_plain(Answer, json.loads(json.dumps(to_plain(sent))))
    assert (received, received.outcome.changes[0].after) == (sent, settings)
