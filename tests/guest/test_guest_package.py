"""The guest package, installed offline into a folder that plays a mounted image."""

import subprocess
import sys

from tests.support.machine import eventually


def test_it_installs_offline_and_runs_on_the_standard_library_alone(host, tmp_path):
    image = tmp_path / "image"
    for folder in ("usr/bin", "usr/lib/python3/dist-packages", "etc/systemd/system"):
        (image / folder).mkdir(parents=True)
    host.run("guest-package", tmp_path / "package")
    install = [tmp_path / "package/install.sh", image]
    refused = subprocess.run(install, capture_output=True, text=True)
    assert (refused.returncode, "Python 3.11" in refused.stderr) == (5, True)

    (image / "usr/bin/python3").touch()
    subprocess.run(install, check=True)
    assert (image / "etc/systemd/system/multi-user.target.wants/vnpu-agent.service").exists()
    assert str((image / "usr/lib/python3/dist-packages/vnpu").readlink()) == "/opt/vnpu/lib/vnpu"
    launcher = (image / "usr/local/bin/vnpu").read_text().replace("/opt/vnpu", f"{image}/opt/vnpu")
    host.card(a=(10, "64MiB"))
    spec = host.spec({"slices": [{"name": "b", "share": 20}]})
    for command, said in [
        (["--help"], "bench"),
        (["apply", spec], "Created slice 'b'"),
        (["slice-list"], "20%"),
        (["tree"], "slice b"),
        (["metrics", "--interval", "0.1"], 'vnpu_slice_busy_seconds_total{slice="b"}'),
        (["slice-info", "b"], "--measure"),
        (["slice-info", "b", "--measure", "--json"], '"flops"'),  # With the system's numpy.
        (["task-submit", "--name", "job", "--share", "5", "--", "true"], "job"),
        (["task-wait", "job"], "finished"),
        (["events", "--since", "1h", "--timeout", "0", "--about", "job"], "started on npu0"),
    ]:
        bare = [sys.executable, "-IS", "-c", launcher, "--state-dir", host.layout.state, *command]
        assert said in subprocess.run(bare, stdout=subprocess.PIPE, text=True, check=True).stdout
    (tmp_path / "settings.yaml").write_text("alerts: [{name: small, figure: promised_share, below: 15}]")
    with subprocess.Popen([*bare[:6], "--settings", tmp_path / "settings.yaml", "watch"]) as watch:
        try:
            eventually(lambda: host.json("logs", "--grep", "small is firing"))
        finally:
            watch.terminate()
    for command in (["bench"], ["setvcpus", "vm", "2"]):
        refused = subprocess.run([sys.executable, "-IS", "-c", launcher, *command], capture_output=True, text=True)
        assert (refused.returncode, "Run it on the host" in refused.stderr) == (5, True)
