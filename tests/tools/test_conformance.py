"""`vnpu conformance`, with a scripted workload whose figures can be checked by hand."""

import json
import shlex
import signal
import subprocess
import sys

import lxml.html
import pytest
from click.testing import CliRunner

from tests.support.machine import CARD_CPU, eventually, processes_naming
from tests.support.rig import CARD
from vnpu.cli.main import cli
from vnpu.manager import Manager
from vnpu.tools.conformance import protocol
from vnpu.types.errors import BadInput, DoesNotFit, NotFound, NotReady, VnpuError

HOSTILE = """</td><script>alert(1)</script><img src="//x.invalid/{{ 7*7 }}" onerror='&amp;'>"""
# Alone, mobilenet does 100 a second. A slice delivers 0.8 of its share, and the first one only 0.64.
SCRIPT = r"""
echo "$1 $2 $3 $VNPU_SHARE" >> "$0.log"
[ -e "$0.hook" ] && . "$0.hook"
case $1 in mobilenet) rate=100;; resnet50) rate=40;; vgg16) rate=10;; *) rate=50;; esac
part=0.8 time=10
case $VNPU_SLICE$VNPU_INSTANCE in "") part=1;; */conformance-0/*) time=12.5;; esac
echo "Loading {the model}"
echo "{\"samples\": $(awk "BEGIN { print $rate * $VNPU_SHARE * $part / 10 }"), \"seconds\": $time}"
"""
ONE = ("--model", "mobilenet", "--phase", "inference")


class Scripted:
    def __init__(self, folder, name="load"):
        self.path, self.output = folder / name, folder / "out"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text(SCRIPT)
        self.command = ["conformance", "--output", self.output, "--workload", f"sh {shlex.quote(str(self.path))}"]

    def first(self, script):
        self.path.with_name(f"{self.path.name}.hook").write_text(script)

    def calls(self):
        log = self.path.with_name(f"{self.path.name}.log")
        return log.read_text().splitlines() if log.exists() else []

    def report(self):
        return json.loads((self.output / "report.json").read_text())


def case(report, test, name, phase="inference"):
    (found,) = (case for case in report["cases"] if (case["test"], case["name"], case["phase"]) == (test, name, phase))
    return found


def departures(report):
    return {departure["id"] for departure in report["departures"]}


def assert_left_nothing(host):
    assert not Manager(host.layout, dry_run=True).ledger.resources()
    assert not (host.layout.state / "conformance").exists()
    assert processes_naming(str(host.folder)) == []


@pytest.fixture
def no_plots(monkeypatch):
    """They take long to draw."""
    monkeypatch.setattr("vnpu.tools.conformance.plots.plots_of", lambda _: {})


@pytest.fixture
def here(host, no_plots):
    """Runs a command in this process, which spares the imports."""

    def run(*arguments):
        given = list(map(str, ("--state-dir", host.layout.state, *arguments)))
        return CliRunner().invoke(cli, given, standalone_mode=False, catch_exceptions=False).stdout

    return run


@pytest.fixture(scope="module")
def whole(shared_host):
    """Every test, by a workload with a hostile name and a hostile reason why it cannot train."""
    load = Scripted(shared_host.folder, HOSTILE)
    load.output = load.command[2] = shared_host.folder / "out"
    load.first(f"[ $2 = training ] && echo {shlex.quote(json.dumps({'unsupported': HOSTILE}))} && exit")
    models = ("--model", "mobilenet", "--model", "resnet50", "--model", "vgg16")
    shared_host.run(*load.command, *models, "--task-counts", "1,4", "--period", "100s")
    assert_left_nothing(shared_host)
    return load


def test_the_measures_are_those_worked_by_hand(whole):
    report = whole.report()
    assert report["format"] == 1
    assert case(report, "baseline", "mobilenet without vnpu")["throughput"] == 100
    full = case(report, "isolation", "mobilenet 25 + 75%")
    assert [(task["expected"], task["throughput"]) for task in full["tasks"]] == [(25, 16), (75, 60)]
    assert (full["kind"], full["deviation"], full["relative_deviation"]) == ("full", 9 + 15, pytest.approx(0.24))
    partial = case(report, "isolation", "resnet50 25 + 50%")
    assert (partial["kind"], partial["deviation"]) == ("not-full", pytest.approx((10 - 6.4) + (20 - 16)))
    mix = "mobilenet 25% + resnet50 25% + vgg16 50%"
    assert case(report, "isolation", mix)["deviation"] == pytest.approx((25 - 16) + (10 - 8) + (5 - 4))
    assert case(report, "loss", mix)["loss"] == pytest.approx(0.25 * 0.36 + 0.75 * 0.2)
    assert [task["loss"] for task in case(report, "loss", "vgg16 4 x 25%")["tasks"]] == pytest.approx(
        [0.36, *[0.2] * 3]
    )
    assert case(report, "fluctuation", "vgg16 4 x 25%")["fluctuation"] == pytest.approx(1.25)
    assert case(report, "scaling", "mobilenet 4 x 25%")["throughput"] == 16 + 3 * 20
    assert case(report, "scaling", "mobilenet 1 x 100%")["fluctuation"] is None


def test_a_trial_that_several_tests_need_runs_once(whole):
    assert whole.calls().count("resnet50 inference 2 25") == 1 + 1 + 4 + 1  # Full, not full, equals, and a mix.


def test_training_is_not_run_by_a_workload_that_cannot_train(whole):
    training = [case for case in whole.report()["cases"] if case["phase"] == "training"]
    assert {(row["status"], row["throughput"], HOSTILE in row["reason"]) for row in training} == {
        ("not-run", None, True)
    }
    assert len([call for call in whole.calls() if "training" in call]) == 4  # Only the baselines were tried.


def test_each_load_is_scheduled_in_each_pattern(whole):
    scenarios = whole.report()["scheduling"]
    wanted = [
        (load, arrival) for load in ("vision", "language", "mixed") for arrival in ("offline", "uniform", "poisson")
    ]
    assert [(row["load"], row["arrival"]) for row in scenarios] == wanted
    for scenario in scenarios:
        # Tasks ask for 0.8 of the period, and deliver from 0.64 to 0.8 of that. Some run past its end.
        assert 0.32 < scenario["cluster_utilization"] < 0.65 and scenario["success_rate"] == scenario["placed"] / 20


def test_the_first_page_has_every_departure_and_reading(whole):
    report = whole.report()
    assert departures(report) == {
        *("emulated-card", "host-processes", "unchecked-models", "workload-data", "formulas", "throughput", "ratios"),
        *("static-scaling", "short-measurements", "not-started-together", "simulated-clock", "one-card"),
        *("scheduling-loads", "short-period", "selection", "not-run"),
    }
    first = lxml.html.parse(whole.output / "report.html").getroot().get_element_by_id("first").text_content()
    assert all(departure["text"] in first for departure in report["departures"])
    assert all(reading["reading"] in first for reading in report["readings"])
    assert "left out: inception-v3, scaling at 2, scaling at 8, scaling at 16." in first


def test_the_page_stands_alone_and_hostile_names_stay_text(whole):
    page = lxml.html.parse(whole.output / "report.html").getroot()
    assert not page.xpath("//script | //@onerror")
    assert {link.partition(",")[0] for *_, link, _ in page.iterlinks()} == {"data:image/svg+xml;base64", "#missing"}
    assert len(page.xpath("//img")) == 5
    assert shlex.split(page.xpath("//code")[0].text) == ["sh", str(whole.path)]
    assert HOSTILE in page.get_element_by_id("missing").text_content()
    assert ["25.0 / 75.0", "16.0 / 60.0", "24.0", "24.0%"] in [[c.text for c in row[-4:]] for row in page.iter("tr")]


def test_a_run_goes_on_after_kill_and_after_ctrl_c(host, here):
    load = Scripted(host.folder)
    command = [*load.command, *ONE, "--test", "scaling", "--task-counts", "1,2"]
    load.first('[ $VNPU_SHARE = 50 ] && exec tail -f "$0"')
    for how in (signal.SIGKILL, signal.SIGINT):
        with subprocess.Popen([*host.command, *map(str, command)], stderr=subprocess.DEVNULL) as run:
            eventually(lambda: len(processes_naming(f"-f\0{load.path}")) == 2)
            with pytest.raises(NotReady, match="Another `vnpu conformance`"):
                here(*command)
            run.send_signal(how)
        eventually(lambda: not processes_naming(str(load.path)))
    assert run.returncode == 130
    assert_left_nothing(host)
    load.first("")
    here(*command)
    assert [call.split()[-1] for call in load.calls()] == ["100", "100", "100", *["50"] * 6, "100"]
    assert [case["throughput"] for case in load.report()["cases"]] == [100, 64, 32 + 40]
    assert_left_nothing(host)


def test_a_named_card_is_kept_and_its_baseline_has_only_its_cores(host, here):
    here("card-create", "npu0", "--cpus", CARD_CPU, "--memory", "100M")
    load = Scripted(host.folder)
    alone = """sh -c 'echo "{\\"samples\\": $(nproc), \\"seconds\\": 0.005}"'"""
    here(*load.command, *ONE, "--card", "npu0", "--test", "isolation", "--ratio", 100, "--baseline", alone)
    assert [case["throughput"] for case in load.report()["cases"]] == [200, 64]
    assert "baseline-command" in departures(load.report())
    assert "npu0" in here("card-list")


def test_the_real_clock_runs_tasks_in_the_pool_and_withdraws_them(host, here):
    """Each task would run for ever, so the period cannot end with the card free, however slow the machine is."""
    load = Scripted(host.folder)
    load.first('[ "$VNPU_TASK" ] && exec tail -f "$0"')
    scenario = ("--test", "scheduling", "--load", "vision", "--arrival", "offline", "--ratio", 50)
    command = [*load.command, *ONE, *scenario, "--clock", "real"]
    with subprocess.Popen([*host.command, *map(str, command), "--period", "1m"], stderr=subprocess.DEVNULL) as run:
        eventually(lambda: len(processes_naming(f"-f\0{load.path}")) == 2)
        run.kill()
    here(*command, "--period", 1, "--restart")
    (row,) = load.report()["scheduling"]
    assert (row["status"], row["finished"]) == ("done", 0) and row["placed"] <= 2 and row["cluster_utilization"] < 0.1
    assert {task["state"] for task in json.loads(here("task-list", "--all", "--json"))} == {"cancelled"}
    eventually(lambda: not processes_naming(str(host.folder)))
    assert_left_nothing(host)


@pytest.fixture
def ascend(rig, no_plots):
    """A card of fixed sizes."""
    rig.ascend()
    load = Scripted(rig.folder)
    load.run = lambda *more: rig.json(*load.command, "--card", CARD, *ONE, *more)
    return load


def test_a_real_card_is_judged_by_what_it_granted(rig, ascend):
    report = ascend.run("--test", "isolation", "--test", "scaling", "--ratio", "10,40", "--task-counts", "2,16")
    rounded_up = case(report, "isolation", "mobilenet 10 + 40%")
    assert [(task["asked_share"], task["share"]) for task in rounded_up["tasks"]] == [(10, 12.5), (40, 50)]
    assert rounded_up["deviation"] == pytest.approx(0.2 * 62.5)
    too_many = case(report, "scaling", "mobilenet 16 x 6.2%")
    assert too_many["status"] == "not-run" and "needs" in too_many["reason"] and "0 free" in too_many["reason"]
    assert {"fixed-sizes", "not-run"} <= departures(report) and "emulated-card" not in departures(report)
    assert rig.json("slice-list") == [] and rig.json("card-info", CARD)["free_share"] == 100


def test_the_simulated_clock_places_on_a_real_card(ascend):
    options = ("--test", "scheduling", "--load", "vision", "--arrival", "uniform", "--ratio", 40, "--period", 100)
    (scenario,) = ascend.run(*options)["scheduling"]
    assert (scenario["status"], scenario["requests"], scenario["sample_seconds"]) == ("done", 20, 1)
    assert set(scenario["timeline"]) <= {0, 0.4, 0.8}  # Two halves, each delivering 0.8 of its share.


def test_no_workload_starts_before_all_are_ready(ascend):
    slow = '[ $VNPU_SHARE = 50 ] && sleep 0.3; echo ready >> "$0.log"'
    ascend.first(f"""{slow}; echo '{{"ready": true}}'; read line; echo go >> "$0.log" """)
    report = ascend.run("--test", "isolation", "--ratio", "25,50", "--seconds", 0.01)
    alone, pair = ["ready", "go"], ["ready", "ready", "go", "go"]
    assert [call for call in ascend.calls() if " " not in call] == [*alone, *pair, *alone, *alone]
    assert "not-started-together" not in departures(report)


def test_a_failed_case_is_reported_and_tried_again(ascend):
    options = ("--test", "isolation", "--ratio", 25, "--ratio", 50, "--seconds", 0.01)
    faults = [
        ("printf 'out of \\033[31mmemory' >&2; exit 3", 60, "status 3 and no figures: out of [31mmemory"),
        ("sleep 100", 0.1, "no figures in time"),
    ]
    for fault, timeout, reason in faults:
        ascend.first(f"if [ $VNPU_SHARE = 25 ]; then {fault}; fi")
        with pytest.raises(VnpuError, match="A case failed"):
            ascend.run(*options, "--timeout", timeout)
        assert reason in case(ascend.report(), "isolation", "mobilenet 1 x 25%")["reason"]
    ascend.first("")
    assert {case["status"] for case in ascend.run(*options)["cases"]} == {"done"}
    assert [call.split()[-1] for call in ascend.calls() if not call.endswith("25")] == ["100", "100", "50", "100"]


@pytest.mark.parametrize(("slow", "rounds"), [(1, [50, 100, 100]), (3, [100, 50, 100]), (5, [100, 100, 50])])
def test_one_slow_round_does_not_set_the_baseline_and_is_told(ascend, slow, rounds):
    ascend.first(f"""[ $(wc -l < "$0.log") = {slow} ] && echo '{{"samples": 50, "seconds": 1}}' && exit""")
    report = ascend.run("--test", "isolation", "--ratio", 25, "--ratio", 50)
    baseline, quarter, _ = report["cases"]
    assert (baseline["rounds"], baseline["throughput"], quarter["loss"]) == (rounds, 100, pytest.approx(0.2))
    assert "unsteady-machine" in departures(report)


@pytest.mark.parametrize("failing", [1, 2, 3])
def test_what_waited_for_a_failed_baseline_is_measured_once_that_works(ascend, failing):
    options = ("--model", "vgg16", "--test", "isolation", "--ratio", 50)
    ascend.first(f"""[ $(grep -c "^mobilenet.* 100$" "$0.log") = {failing} ] && [ $1 = mobilenet ] && exit 3""")
    with pytest.raises(VnpuError, match="A case failed"):
        ascend.run(*options)
    statuses = [case["status"] for case in ascend.report()["cases"] if case["models"] == ["mobilenet"]]
    assert statuses == ["failed", "not-run"]
    ascend.first("")
    assert {case["status"] for case in ascend.run(*options)["cases"]} == {"done"}


def test_a_mistyped_workload_leaves_no_results_to_refuse_and_restart_discards_others(ascend):
    with pytest.raises(VnpuError, match="status 127"):
        ascend.run("--test", "loss", "--workload", "no-such-program")
    ascend.run("--test", "loss")
    with pytest.raises(BadInput, match="`tests` is"):
        ascend.run("--test", "fluctuation")
    assert ascend.run("--test", "fluctuation", "--restart")["cases"][-1]["fluctuation"] == 1
    (ascend.output / "progress.json").write_text("[")
    with pytest.raises(BadInput, match="cannot be read"):
        ascend.run("--test", "fluctuation")


def test_a_card_that_is_in_use_or_that_the_workload_cannot_drive_is_refused(rig, ascend):
    with pytest.raises(BadInput, match="--workload"):
        rig.run("conformance", "--card", CARD, "--output", ascend.output)
    with pytest.raises(NotFound):
        ascend.run("--card", "npu9")
    rig.cut("theirs", "--share", 25)
    with pytest.raises(DoesNotFit, match="is in use"):
        ascend.run()
    assert [row["name"] for row in rig.json("slice-list")] == ["theirs"] and not ascend.calls()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (("--ratio", "50,75"), "125% of the card"),
        (("--period", "soon"), "not a period"),
        (("--seconds", "nan"), "not a number of seconds"),
        (("--task-counts", "0"), "not a list of task counts"),
        (("--workload", "'open"), "Cannot split"),
        (("--model-file", "alexnet=a.onnx"), "NAME=FILE"),
        (("--workload", "x", "--model-file", "vgg16=a.onnx"), "Put {model_folder}"),
        (("--workload", "x", "--images", "/"), "Put {inputs_file}"),
        (("--card", "a", "--memory", "1G"), "Keep one"),
        (("--clock", "real"), "needs a --period"),
        (("--clock", "real", "--period", "1m", "--mode", "vm"), "starts no VMs"),
        (("--template", sys.executable), "Give --mode"),
    ],
)
def test_bad_options(rig, options, complaint):
    with pytest.raises(BadInput, match=complaint):
        rig.run("conformance", "--dry-run", *options)


def test_a_dry_run_lists_the_standards_cases(rig):
    listed = [row for row in rig.json("conformance", "--dry-run") if row["phase"] == "training"]
    scaling = [row["name"] for row in listed if row["test"] == "scaling" and "vgg16" in row["name"]]
    assert scaling == [f"vgg16 {cut}%" for cut in ("1 x 100", "2 x 50", "4 x 25", "8 x 12.5", "16 x 6.2")]
    assert [row["name"] for row in listed if row["kind"] == "mixed"] == [
        "mobilenet 25% + resnet50 25% + vgg16 50%",
        "mobilenet 50% + mobilenet 25% + vgg16 25%",
        "mobilenet 25% + resnet50 25% + inception-v3 50%",
    ]


def test_figures_are_found_among_other_output():
    assert protocol.said_in('{oops\n[1]\n{\n "samples": 3,\n "seconds": 2\n}\nbye') == {"samples": 3, "seconds": 2}


@pytest.mark.parametrize("seconds", ["0", "-1", "NaN", "1e999", "true", '"2"', "null", "9" * 400])
def test_figures_that_are_no_measurement_are_refused(seconds):
    with pytest.raises(VnpuError, match="numbers above 0"):
        protocol.count_of(protocol.said_in(f'{{"samples": 1, "seconds": {seconds}}}'))
