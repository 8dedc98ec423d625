"""The `container` mode, with real podman."""

import os

import pytest

from tests.support.machine import eventually, kill
from tests.support.workloads import classified, container, imported, output_of, run_podman, write_job
from vnpu.containers import podman

pytestmark = pytest.mark.vm
QUARTER = {"card": "npu0", "share": 25, "memory": "128MiB"}


@pytest.fixture(scope="module")
def own_image(images, tmp_path_factory):
    with imported(images, tmp_path_factory.mktemp("whole")) as name:
        yield name


@pytest.fixture
def card(host):
    host.card(neighbour=(25, "128MiB"))
    write_job(host.folder / "job")
    return host


def test_a_container_sees_its_own_slice_and_no_other(card, images):
    before = sorted(images.container_root.iterdir())
    spec = card.spec({"containers": [container(images, "c", "classify.py", QUARTER, env={"GREETING": "a b=c"})]})
    assert card.json("apply", spec)["changed"]
    report = classified(output_of(card, "c"))
    assert (report["sockets"], report["env"]["GREETING"]) == (["/run/vnpu/devices/c/slice.sock"], "a b=c")
    assert not card.json("apply", spec)["changed"]
    assert [(row["name"], row["state"], row["exit_code"]) for row in card.json("container-list")] == [
        ("c", "exited", 0)
    ]
    assert "belongs to the container 'c'" in card.run("exec", "c", "--", "true", status=1).stderr
    card.run("delete", spec)
    assert card.layout.podman_name("c") not in podman.listing()
    assert card.names("slice-list") == ["neighbour"]
    assert sorted(images.container_root.iterdir()) == before


def test_an_unmodified_program_runs_where_onnx_runtime_is_not_installed(card, images):
    assert not list(images.container_root.rglob("onnxruntime*"))
    card.run("apply", card.spec({"containers": [container(images, "c", "unmodified.py", QUARTER)]}))
    classified(output_of(card, "c"))


@pytest.mark.skipif(os.geteuid() != 0, reason="podman 4 reads CDI files from root's folders only")
def test_podman_run_by_hand(card, images):
    device = card.json("slice-info", "neighbour")["cdi_name"]
    options = [
        "--rm",
        "--network=none",
        *podman.limit_options(),
        f"--volume={card.folder}/job:/job:ro",
        f"--device={device}",
    ]
    script = "python3 /job/classify.py && ! rm /run/vnpu/devices/*/slice.sock && ! touch /opt/vnpu/runtime/vnpu/x"
    classified(run_podman("run", *options, "--rootfs", f"{images.container_root}:O", "sh", "-c", script))


@pytest.mark.parametrize("form", ["name", "archive"])
def test_a_users_own_image(card, images, own_image, form):
    if form == "archive":
        podman.save(own_image, card.folder / "image.tar")
    image = own_image if form == "name" else "image.tar"
    card.run("apply", card.spec({"containers": [container(images, "c", "", QUARTER, image=image, command=None)]}))
    assert classified(output_of(card, "c"))["env"]["PYTHONPATH"].endswith(":/own/lib")


def test_a_changed_container_is_replaced_and_a_failed_change_is_taken_back(card, images):
    (card.folder / "out").mkdir()

    def apply(status=0, **changes):
        wanted = container(images, "c", "", QUARTER, volumes=["./out:/out"], **changes)
        return card.run("apply", card.spec({"containers": [wanted]}), status=status)

    for word in ("one", "two"):
        apply(command=["sh", "-c", f"echo {word} | tee /out/word"])
        assert output_of(card, "c") == (card.folder / "out/word").read_text() == f"{word}\n"
    assert "/no/such/program" in apply(1, command=["/no/such/program"]).stderr
    assert output_of(card, "c") == "two\n"


@pytest.mark.parametrize(("changes", "status"), [({"image": "no-such-image"}, 3), ({"command": ["/no/such"]}, 1)])
def test_a_container_that_cannot_start_leaves_nothing(card, images, changes, status):
    card.run("apply", card.spec({"containers": [container(images, "c", "", QUARTER, **changes)]}), status=status)
    assert card.names("slice-list") == ["neighbour"]
    assert card.layout.podman_name("c") not in podman.listing()


def test_a_container_carries_on_through_kills_and_can_be_stopped(card, images):
    card.run("apply", card.spec({"containers": [container(images, "c", "steady.py", QUARTER)]}))

    def lines():
        return card.run("container-logs", "c").stdout.splitlines()

    eventually(lines)
    for role in ("worker_pid", "scheduler_pid", "supervisor_pid"):
        kill((card.usage("c") | card.json("card-info", "npu0"))[role])
        count = len(lines())
        eventually(lambda count=count: any(line.startswith("ok") for line in lines()[count + 1 :]))
    assert [int(line.split()[1]) for line in lines()][:6] == list(range(6))
    assert sum(line.startswith("failed") for line in lines()) <= 2
    for command, state in [(("container-stop", "--time=0"), "exited"), (("container-start",), "running")]:
        card.run(*command, "c")
        assert card.json("container-list")[0]["state"] == state


@pytest.fixture
def database(images, tmp_path):
    """An image with a VOLUME, and a spec whose container adds a row to that and prints them all."""
    with imported(images, tmp_path, "--exclude=./usr/*", changes=["VOLUME /data"]) as name:
        command = ["/bin/sh", "-c", 'echo "$ROW" >> /data/rows; cat /data/rows']
        volumes = [f"{images.container_root}/usr:/usr:ro"]
        yield lambda row, **more: {
            "containers": [
                {"name": "db", "image": name, "command": command, "volumes": volumes, "env": {"ROW": row}} | more
            ]
        }


def test_a_volume_outlives_its_container_until_its_removal_is_asked_for(host, database):
    def rows_after(row):
        host.run("apply", host.spec(database(row)))
        return output_of(host, "db").splitlines()

    before = run_podman("volume", "ls", "--quiet")
    assert [rows_after(row) for row in ("a", "two\nlines")][-1] == ["a", "two", "lines"]
    host.run("apply", host.spec(database("x", command=["/no/such"])), status=1)
    assert "Kept the volume" in host.run("delete", host.folder / "spec.yaml").stdout
    host.run("apply", host.spec(database("x", command=["/no/such"])), status=1)
    assert host.names("storage-list") == ["container/db"]
    assert rows_after(" # 'b' ") == ["a", "two", "lines", " # 'b' "]
    assert "'b'" not in run_podman("inspect", "--format={{.Config.CreateCommand}}", host.layout.podman_name("db"))
    host.run("delete", "--remove-all-storage", host.folder / "spec.yaml")
    assert run_podman("volume", "ls", "--quiet") == before and host.json("storage-list") == []


@pytest.mark.parametrize("harm", [("stop",), ("rm", "--force")])
def test_apply_brings_back_a_container_that_was_stopped_or_removed(card, images, harm):
    command = ["sh", "-c", "trap 'exit 0' TERM; echo up; sleep 600 & wait"]
    spec = card.spec({"containers": [container(images, "c", "", QUARTER, command=command)]})
    card.run("apply", spec)
    eventually(lambda: card.run("container-logs", "c").stdout)
    run_podman(*harm, card.layout.podman_name("c"))
    assert card.json("apply", spec)["changed"] and card.json("container-list")[0]["state"] == "running"
    assert not card.json("apply", spec)["changed"]
