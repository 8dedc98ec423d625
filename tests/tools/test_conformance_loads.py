"""The conformance tests' networks, inputs, built-in workload and arrivals."""

import json
import statistics

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from PIL import Image

from vnpu.manager import Manager
from vnpu.tasks.task import Need, Request
from vnpu.tools.conformance import arrivals, inputs, scheduling, training, workload
from vnpu.tools.conformance.arrivals import Kind, Order
from vnpu.tools.conformance.job import Job
from vnpu.tools.conformance.networks import NETWORKS
from vnpu.tools.conformance.settings import Settings
from vnpu.types.errors import BadInput

HEAD = 2 * 256 + 2  # The language model's two classes.
PUBLISHED = {
    "mobilenet": 4_231_976,
    "resnet50": 25_557_032,
    "vgg16": 138_357_544,
    "inception-v3": 23_834_568,
    "transformer": 11_170_560 + HEAD,
}


def classifier(opset=17, shape="batch, 3, 1, 1", last="Gemm<transB = 1>(flat, w, b)"):
    return onnx.parser.parse_model(f"""
        <ir_version: 7, opset_import: ["" : {opset}]>
        net (float[{shape}] x) => (float[batch, 3] y)
        <float[3, 3] w = {{1, 2, 0, 0, 1, 0, 0, 0, 1}}, float[3] b = {{0, 0, 0}}>
        {{ flat = Flatten(x)  y = {last} }}""")


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_has_its_published_number_of_parameters(name):
    assert NETWORKS[name]().parameters == PUBLISHED[name]


@pytest.mark.parametrize(("opset", "transposed"), [(9, 1), (17, 0)])
def test_a_training_step_descends_the_gradient(opset, transposed):
    step = training.step_of(classifier(opset, last=f"Gemm<transB = {transposed}>(flat, w, b)"))
    session = onnxruntime.InferenceSession(step.SerializeToString())
    zeros = {"w": np.zeros((3, 3), np.float32), workload.LABEL: np.float32([[1, 0, 0]])}
    loss, weights, bias = session.run(None, {"x": np.float32([3, 6, 0]).reshape(1, 3, 1, 1), **zeros})
    # Each class is guessed at a third, so the miss is (2, -1, -1) / 3. The rate is 0.001.
    assert loss == pytest.approx(np.log(3))
    assert 3000 * bias == pytest.approx([2, -1, -1])
    assert 1000 * (weights if transposed else weights.T) == pytest.approx(np.outer([2, -1, -1], [1, 2, 0]))


def test_training_learns_the_same_on_a_slice_as_without(host):
    host.card(a=(100, "200M"))
    step, batch = training.step_of(classifier()).SerializeToString(), {"x": np.ones((2, 3, 1, 1), np.float32)}
    trainers = map(workload.trainer, (onnxruntime.InferenceSession(step), host.session("a", step)))
    direct, on_slice = ([train(batch) for _ in range(5)] for train in trainers)
    assert direct == on_slice == sorted(set(direct), reverse=True)


@pytest.fixture
def pictures(tmp_path):
    (tmp_path / "pictures/n01").mkdir(parents=True)
    Image.new("RGB", (30, 20), "red").save(tmp_path / "pictures/n01/a.png")
    Image.new("L", (20, 30)).save(tmp_path / "pictures/n01/b.JPEG")
    return tmp_path / "pictures"


@pytest.mark.parametrize(("shape", "red"), [("n, 3, h, w", (0, 0, 0, 5, 5)), ("1, 8, 8, 3", (0, 0, 5, 5, 0))])
def test_images_are_fitted_to_the_model(tmp_path, pictures, shape, red):
    inputs.write(tmp_path / "in.npz", classifier(shape=shape), 8, inputs.images_in(pictures))
    (batches,) = np.load(tmp_path / "in.npz").values()
    assert (len(batches), batches.size, batches.dtype) == (2, 2 * 3 * 8 * 8, np.float32)
    assert batches[red] == pytest.approx((1 - 0.485) / 0.229)


def test_the_built_in_workload_on_supplied_models_and_images(host, tmp_path, pictures):
    onnx.save(classifier(), tmp_path / "a.onnx")
    onnx.save(classifier(last="MatMul(flat, w)"), tmp_path / "b.onnx")
    files = ("--model-file", f"mobilenet={tmp_path}/a.onnx", "--model-file", f"vgg16={tmp_path}/b.onnx")
    cases = ("--model", "mobilenet", "--model", "vgg16", "--phase", "training", "--test", "isolation", "--seconds", 0.1)
    # Each needs 257 MiB, so the card holds one.
    sizes = ("--ratio", 50, "--ratio", "25,25", "--memory", "300M")
    host.run("conformance", *files, *cases, *sizes, "--images", pictures, "--output", tmp_path)
    report = json.loads((tmp_path / "report.json").read_text())
    alone, untrainable, half, crowded, *_ = report["cases"]
    assert (alone["status"], half["status"]) == ("done", "done")
    assert untrainable["status"] == "not-run" and "no Gemm layer" in untrainable["reason"]
    assert crowded["status"] == "not-run" and "257MiB" in crowded["reason"]
    assert (report["data"], report["settings"]["images"]["count"]) == ("images", 2)
    assert report["models"][0] == {"name": "mobilenet", "source": "supplied", "parameters": 12}
    said = {departure["id"] for departure in report["departures"]}
    assert {"own-images", "last-layer-training"} <= said and not {"synthetic-data", "seeded-weights"} & said


@pytest.mark.parametrize(
    ("file", "content", "complaint"),
    [
        ("model.onnx", b"\xff not a model", "is not an ONNX model"),
        ("model.onnx", b"", "Cannot feed .*model.onnx"),
        ("model.onnx", classifier(shape="1, 3").SerializeToString(), "one batch of images"),
        ("pictures/c.png", b"text", "c.png is unreadable"),
    ],
    ids=["garbage", "empty", "no images", "bad image"],
)
def test_a_bad_file_is_named(tmp_path, pictures, file, content, complaint):
    onnx.save(classifier(), tmp_path / "model.onnx")
    settings = Settings.of("quick", model_files={"vgg16": str(tmp_path / "model.onnx")}, images=str(pictures))
    before = Job(settings, tmp_path / "work").digests()
    (tmp_path / file).write_bytes(content)
    job = Job(settings, tmp_path / "work")
    assert job.digests() != before
    with pytest.raises(BadInput, match=complaint):
        job.prepare(["vgg16"], tmp_path / "cache", print)


KINDS = [Kind("vgg16", "inference", 500, 0.5, 4, 10), Kind("transformer", "inference", 250, 0.25, 20, 100)]


def test_the_patterns_of_arrival():
    settings = Settings.of("quick", period=1000)
    offline, uniform, poisson = (arrivals.orders_of("mixed", arrival, KINDS, settings) for arrival in settings.arrivals)
    assert {order.arrives for order in offline} == {0}
    assert [order.arrives for order in uniform] == list(range(0, 1000, 5))
    gaps = np.diff([order.arrives for order in poisson])
    assert (gaps.mean(), statistics.stdev(gaps)) == pytest.approx((5, 5), rel=0.2)  # As for an exponential.
    assert [order[1:] for order in offline] == [order[1:] for order in poisson]
    assert sum(order.seconds * order.kind.granted for order in offline) == pytest.approx(800)
    slow, fast = (min(order.seconds for order in offline if order.kind == kind) for kind in KINDS)
    assert slow / fast == pytest.approx(20 / 4)
    assert arrivals.orders_of("mixed", "offline", KINDS[:1], settings) == []


def test_a_simulated_period_worked_by_hand(host):
    """Two halves run from 0 to 4 and a third from 4 to 6. Of two whole cards at 8, one is placed by 10."""
    half, whole = KINDS[0], Kind("vgg16", "inference", 1000, 1, 9, 10)
    huge = whole._replace(model="huge")
    orders = [Order(0, half, 4), Order(0, half, 4), Order(1, half, 2), Order(2, huge, 1), *[Order(8, whole, 5)] * 2]

    def request_of(order):
        return Request((Need(order.kind.share, 1 << 40 if order.kind == huge else None),))

    host.card()
    observed = Manager(host.layout, dry_run=True).observe(ask_libvirt=False)
    row = scheduling.row_of(scheduling.simulate(observed, orders, request_of, 10))
    assert row["timeline"] == pytest.approx([*[0.8] * 4, 0.4, 0.4, 0, 0, 0.9, 0.9])
    assert [row[key] for key in ("requests", "holdable_requests", "placed", "finished")] == [6, 5, 4, 3]
    assert (row["success_rate"], row["mean_wait_seconds"]) == (4 / 5, 3 / 4)
    assert (row["cluster_utilization"], row["occupied_card_utilization"]) == pytest.approx((5.8 / 10, 5.8 / 8))
    assert row["task_utilization"] == pytest.approx((0.8 + 0.8 + 0.4 + 0.9) / 4)
