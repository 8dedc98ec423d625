"""Commands on another host, through a real sshd."""

import json
import signal

import pytest
import yaml

from tests.support.hosts import private_lan
from tests.support.machine import card_spec, eventually

pytestmark = pytest.mark.fleet
ALPHA = "qemu+ssh://alpha/system"
SOON_GIVES_UP = "ServerAliveInterval 1\nServerAliveCountMax 3\nConnectTimeout 3\n"
# It says that it has begun, and leaves word of the signal that ends it.
WAITER = "trap 'echo TERM > ended; exit 9' TERM; echo begun; sleep 600 & wait"


@pytest.fixture(scope="module")
def lan():
    with private_lan() as item:
        desk, alpha, beta = map(item.host, ("desk", "alpha", "beta"))
        for host in (alpha, beta):
            host.start_sshd()
            desk.meet(host)
        alpha.start_libvirt()
        alpha.run("apply", "/dev/stdin", input=yaml.safe_dump({"cards": [card_spec()]}))
        alpha.run("slice-create", "a", "--share", 10)
        alpha.run("card-set", "npu0", "--no-hold-programs")  # These hosts have no cgroups.
        yield desk, alpha, beta


@pytest.fixture
def alpha(lan):
    yield lan[1]
    lan[1].plug(True)
    (lan[1].home / "ended").unlink(missing_ok=True)


@pytest.fixture
def desk(lan):
    known_hosts = lan[0].home / ".ssh/known_hosts"
    before = known_hosts.read_text()
    yield lan[0]
    known_hosts.write_text(before)
    (lan[0].home / ".ssh/config").write_text("")


def key_of(host):
    return (host.home / ".ssh/host_key.pub").read_text()


def test_a_change_is_made_wholly_on_the_other_host(desk, alpha):
    assert desk.run("-c", ALPHA, "slice-create", "b", "--share", 20).stdout == "Created slice 'b'\n"
    assert (alpha.names("slice-list"), desk.names("slice-list")) == (["a", "b"], [])
    assert desk.json("-c", ALPHA, "slice-info", "b")["topology"]["host"] == "alpha"
    assert "70%" in desk.run("-c", ALPHA, "slice-create", "c", "--share", 71, status=4).stderr
    desk.sh(f"LIBVIRT_DEFAULT_URI={ALPHA} vnpu slice-delete b")
    assert desk.run("-c", ALPHA, "slice-info", "b", status=3).stderr.startswith("error: There is no slice 'b'")
    assert desk.run(input=f"connect {ALPHA}\nslice-list --json\n").stdout == alpha.run("slice-list", "--json").stdout


def test_files_that_a_command_reads_travel_with_it(desk, alpha):
    spec = "name: mine\nslices: [{name: carried, share: 5}]\n"
    desk.sh("mkdir /run/only-here && cat > '/run/only-here/my spec.yaml'", input=spec)
    desk.sh(f"cd /run/only-here && vnpu -c {ALPHA} apply './my spec.yaml'")
    assert "carried" in alpha.names("slice-list")
    desk.run("-c", ALPHA, "delete", "/dev/stdin", input=spec)
    assert alpha.names("slice-list") == ["a"]
    desk.run("-c", ALPHA, "keypair-create", "mine", "--public-key=.ssh/id_ed25519.pub")
    assert alpha.json("keypair-show", "mine")["fingerprint"] in desk.sh("ssh-keygen -lf .ssh/id_ed25519.pub").stdout
    assert "Cannot read gone.yaml" in desk.run("-c", ALPHA, "apply", "gone.yaml", status=2).stderr


def test_arguments_output_and_status_arrive_unchanged(desk, alpha):
    words = ["$HOME `id`", "it's; 测试", "", "--help"]
    script = 'printf "%s\\n" "$@"; head -c 3000000 /dev/zero | tr "\\0" x; echo aside >&2; exit 7'
    done = desk.run("-c", ALPHA, "exec", "a", "--", "sh", "-c", script, "sh", *words, status=7)
    assert (done.stdout, done.stderr) == ("".join(f"{word}\n" for word in words) + "x" * 3_000_000, "aside\n")
    assert desk.run("-c", ALPHA, "exec", "a", "--", "sh", "-c", "exit 255", status=255).stdout == ""


@pytest.mark.parametrize(
    ("known", "complaint"),
    [
        ("", "Host key verification failed"),
        ("alpha {beta}", "Host key verification failed"),
        ("alpha {alpha}@revoked * {alpha}", "Host key verification failed"),
    ],
)
def test_a_host_whose_key_is_not_trusted_is_sent_nothing(lan, desk, alpha, known, complaint):
    (desk.home / ".ssh/known_hosts").write_text(known.format(alpha=key_of(alpha), beta=key_of(lan[2])))
    (desk.home / ".ssh/config").write_text("StrictHostKeyChecking no\n")
    logins = (alpha.folder / "sshd.log").read_text().count("publickey")
    assert complaint in desk.run("-c", ALPHA, "slice-create", "x", "--share", 1, status=5).stderr
    assert (alpha.folder / "sshd.log").read_text().count("publickey") == logins


def test_the_users_ssh_configuration_is_honoured(desk, alpha):
    desk.sh("ssh-keygen -q -t ecdsa -N '' -f .ssh/other && mv .ssh/id_ed25519 .ssh/for_beta")
    try:
        (desk.home / ".ssh/config").write_text("Include more\n")
        assert "Permission denied" in desk.run("-c", ALPHA, "slice-list", status=5).stderr
        with (alpha.home / ".ssh/authorized_keys").open("a") as file:
            file.write((desk.home / ".ssh/other.pub").read_text())
        (desk.home / ".ssh/hashed").write_text(f"rack {key_of(alpha)}")
        desk.sh("ssh-keygen -H -f .ssh/hashed")
        lines = ["Host Rack*", f"HostName {alpha.address}", "HostKeyAlias rack", "UserKnownHostsFile ~/.ssh/hashed"]
        lines += ["IdentityFile %d/.ssh/other", "ProxyJump beta", "Host beta", "IdentityFile ~/.ssh/for_beta"]
        (desk.home / ".ssh/more").write_text("\n".join(lines) + "\n")
        assert desk.names("-c", "qemu+ssh://root@Rack7/system", "slice-list") == ["a"]
        assert "from 192.0.2.3" in (alpha.folder / "sshd.log").read_text().rpartition("Accepted")[2]
        (desk.home / ".ssh/config").write_text("")
        with_agent = f"ssh-agent sh -c 'ssh-add -q .ssh/other && vnpu -c {ALPHA} slice-list --json'"
        assert json.loads(desk.sh(with_agent).stdout)[0]["name"] == "a"
        assert desk.names("-c", f"{ALPHA}?keyfile=.ssh/other", "slice-list") == ["a"]
    finally:
        desk.sh("mv .ssh/for_beta .ssh/id_ed25519")


def test_without_vnpu_there_reports_come_from_libvirt_and_changes_are_refused(desk, alpha):
    uri = f"{ALPHA}?vnpu=/nowhere/vnpu"
    done = desk.run("-c", uri, "nodeinfo", "--json")
    assert json.loads(done.stdout)["cpus"] == alpha.json("nodeinfo")["cpus"]
    assert "Asking its libvirt instead" in done.stderr
    assert "vnpu does not answer on alpha" in desk.run("-c", uri, "slice-create", "x", "--share", 1, status=5).stderr


@pytest.mark.parametrize(
    ("uri", "status", "complaint"),
    [
        ("qemu+ssh://-oProxyCommand=x/system", 2, "names no host"),
        ("qemu+ssh:///system", 2, "names no host"),
        ("qemu+ssh://alpha:port/system", 2, "names no host"),
        ("qemu+ssh://alpha:2222/system", 5, "Cannot reach alpha by SSH"),
    ],
)
def test_a_bad_address_is_explained(desk, alpha, uri, status, complaint):
    (desk.home / ".ssh/known_hosts").write_text(f"[alpha]:2222 {key_of(alpha)}")
    assert complaint in desk.run("-c", uri, "slice-list", status=status).stderr
    assert "Usage" in desk.run("-c", uri, "slice-list", "--help").stdout


def test_a_host_without_cgroups_refuses_a_program_that_it_should_hold(desk, alpha):
    alpha.run("card-set", "npu0", "--hold-programs")
    try:
        done = desk.run("-c", ALPHA, "exec", "a", "--", "echo", "ran", status=5)
        assert done.stdout == "" and "no cgroup can be made" in done.stderr
    finally:
        alpha.run("card-set", "npu0", "--no-hold-programs")


def start_waiter(desk):
    (desk.home / ".ssh/config").write_text(SOON_GIVES_UP)
    command = f'echo $$; exec vnpu -c {ALPHA} exec a -- sh -c "$0"'
    process = desk.start("sh", "-c", command, WAITER)
    pid = process.stdout.readline().strip()
    assert process.stdout.readline() == "begun\n"
    return process, pid


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_caller_ends_the_command(desk, alpha, number):
    process, pid = start_waiter(desk)
    desk.sh(f"kill -{int(number)} {pid}")
    process.communicate()
    eventually((alpha.home / "ended").exists)
    assert number == signal.SIGKILL or process.returncode == 9


def test_both_ends_notice_a_pulled_cable_and_neither_minds_a_quiet_command(desk, alpha):
    (desk.home / ".ssh/config").write_text(SOON_GIVES_UP)
    desk.run("-c", ALPHA, "exec", "a", "--", "sleep", 6)
    process, _ = start_waiter(desk)
    alpha.plug(False)
    assert "alpha dropped out" in process.communicate()[1] and process.returncode == 5
    eventually((alpha.home / "ended").exists)


def test_of_an_agents_many_keys_only_the_named_one_is_offered(desk):
    """sshd allows six tries, and the right key is the agent's eighth."""
    others = "for n in $(seq 7); do ssh-keygen -q -t ed25519 -N '' -f ~/key; ssh-add -q ~/key; rm ~/key*; done"
    script = f"{others}; ssh-add -q ~/.ssh/id_ed25519; vnpu -c {ALPHA} slice-list"
    (desk.home / ".ssh/config").write_text("IdentityFile ~/.ssh/id_ed25519.pub\nIdentitiesOnly yes\n")
    assert "npu0" in desk.call("ssh-agent", "sh", "-c", script).stdout
