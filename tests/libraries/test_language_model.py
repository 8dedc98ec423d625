"""SmolLM2-135M, as onnxruntime-genai's builder exports it."""

import os
import subprocess

import pytest

from tests.libraries.conftest import PYTHON
from tests.support.machine import CHECKOUT

pytestmark = pytest.mark.libraries

DECODE = """
import sys, numpy as np, onnxruntime as ort, tokenizers
words, session = tokenizers.Tokenizer.from_file("tokenizer.json"), ort.InferenceSession("model.onnx")
new = text = words.encode("The capital of France is Paris. " * 40 + "The capital of Italy is").ids
names = [output.name for output in session.get_outputs()]
cache = [np.zeros((1, 3, 0, 64), "f") for _ in names[1:]]
for _ in range(40):
    feed = {"input_ids": np.array([new]), "attention_mask": np.ones((1, len(text)), np.int64)}
    feed |= {name.replace("present", "past_key_values"): value for name, value in zip(names[1:], cache)}
    if "IOBinding" in sys.argv:
        binding = session.io_binding()
        for name, value in feed.items():
            (binding.bind_cpu_input if isinstance(value, np.ndarray) else binding.bind_ortvalue_input)(name, value)
        for name in names:
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        logits, *cache = binding.get_outputs()
        logits = logits.numpy()
    else:
        logits, *cache = session.run(None, feed)
    new = [int(logits[0, -1].argmax())]
    text = text + new
print(words.decode(text[-40:]))
"""
GENERATE = """
import onnxruntime_genai as genai
model = genai.Model(".")
words, wishes = genai.Tokenizer(model), genai.GeneratorParams(model)
wishes.set_search_options(max_length=24)
generator = genai.Generator(model, wishes)
generator.append_tokens(words.encode("The capital of Italy is"))
while not generator.is_done():
    generator.generate_next_token()
print(words.decode(generator.get_sequence(0)))
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    what = ("-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", "fp32", "-e", "cpu", "--extra_options", "hf_token=false")
    command = [PYTHON, "-m", "onnxruntime_genai.models.builder", "-o", folder, *what]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(CHECKOUT / ".venv/builder")}, check=True)
    return folder


@pytest.mark.parametrize("way", ["run", "IOBinding"])
def test_it_says_the_same_and_its_cache_is_not_copied(card, both_ways, exported, way):
    before = card.bytes_moved("a")
    direct, on_slice = both_ways("-c", DECODE, way, folder=exported)
    assert direct == on_slice and "Rome" in direct
    assert card.bytes_moved("a") - before < 150 << 20  # The prompt's logits take 54 MiB, and each cache 13.


def test_it_runs_on_two_slices_that_are_each_too_small(host, exported):
    host.card(a=(50, "480MiB"), b=(50, "480MiB"))
    assert "DoesNotFit" in host.run("exec", "a", "--", PYTHON, "-c", DECODE, cwd=exported, status=1).stderr
    direct = subprocess.check_output([PYTHON, "-c", DECODE], cwd=exported, text=True)
    assert host.run("exec", "a,b", "--", PYTHON, "-c", DECODE, cwd=exported).stdout == direct


def test_genai_generates_in_its_own_process(both_ways, exported):
    direct, on_slice = both_ways("-c", GENERATE, folder=exported)
    assert direct == on_slice and "Rome" in direct
