"""Each library gives on a slice what it gives directly. The models come from Hugging Face, or with the package."""

import socket
import subprocess
import urllib.request

import pytest

from tests.libraries.conftest import PYTHON
from tests.support import models
from tests.support.machine import eventually

pytestmark = pytest.mark.libraries

MINILM = "Xenova/all-MiniLM-L6-v2"
FETCH = f"""
from huggingface_hub import snapshot_download
folder = snapshot_download("{MINILM}", allow_patterns=["*.json", "*.txt", "onnx/model.onnx"])
texts = ["A slice of a card.", "Eine Scheibe Brot, bitte."]
"""
PROGRAMS = {
    "magika": """
import magika
print(magika.Magika().identify_bytes(b"import sys\\n\\ndef main():\\n    print(sys.argv)\\n" * 9).output.label)
""",
    "rapidocr": """
import cv2, numpy as np, rapidocr
page = cv2.putText(np.full((90, 420, 3), 255, np.uint8), "HELLO SLICE", (20, 60), 0, 1.6, (0, 0, 0), 3)
print(rapidocr.RapidOCR()(page).txts)
""",
    "fastembed": f"""{FETCH}
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
TextEmbedding.add_custom_model("own", PoolingType.MEAN, True, ModelSource(hf="{MINILM}"), 384, "onnx/model.onnx")
print([vector[:4].round(4) for vector in TextEmbedding("own", specific_model_path=folder).embed(texts)])
""",
    "optimum": f"""{FETCH}
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer
tokens = AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
for bound in (False, True):
    model = ORTModelForFeatureExtraction.from_pretrained(folder, subfolder="onnx", use_io_binding=bound)
    print(model(**tokens).last_hidden_state[:, 0, :4].numpy().round(3))
""",
    "sentence-transformers": f"""{FETCH}
from sentence_transformers import SentenceTransformer
model = SentenceTransformer(folder, backend="onnx", model_kwargs={{"file_name": "onnx/model.onnx"}})
print(model.encode(texts)[:, :4].round(3))
""",
}


def calls(card):
    return card.json("top", "--once")["slices"][0]["calls"]


@pytest.mark.parametrize("library", PROGRAMS)
def test_a_library_runs_its_model_on_the_slice(card, both_ways, library):
    before = calls(card)
    direct, on_slice = both_ways("-c", PROGRAMS[library])
    assert direct == on_slice != ""
    assert calls(card) > before


SERVER = """
import os, numpy as np, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
def app(environ, start):
    start("200 OK", [])
    return [b"%d %f" % (os.getpid(), session.run(None, {"x": np.ones((1, 1024), "f")})[0].sum())]
"""


def test_gunicorns_workers_share_one_copy_of_the_weights(host):
    host.card(a=(100, "150MiB"))
    (host.folder / "model.onnx").write_bytes(models.layers(32, 1024))
    (host.folder / "server.py").write_text(SERVER)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gunicorn = [PYTHON, "-m", "gunicorn", "-w", "4", "--preload", "-b", f"fd://{listener.fileno()}", "server:app"]
        url, answers = f"http://127.0.0.1:{listener.getsockname()[1]}", {}

        def all_have_answered():
            answers.update([urllib.request.urlopen(url, timeout=60).read().split()])
            return len(answers) == 4

        command = [*host.command, "exec", "a", "--", *gunicorn]
        with subprocess.Popen(command, cwd=host.folder, pass_fds=[listener.fileno()]) as server:
            try:
                eventually(all_have_answered, 120)
                assert len(set(answers.values())) == 1
                assert len(host.usage("a")["models"]) == 5
            finally:
                server.terminate()
