"""NVIDIA: MIG, both kinds of vGPU, and what a container needs, over stand-ins for NVML and sysfs."""

import json

import pynvml
import pytest

from tests.support import fake_nvml, fake_vendors, samples
from tests.support.rig import CARD, nvidia_mdev
from vnpu.libvirt.domxml import capabilities
from vnpu.types.errors import BadInput, DoesNotFit, NotReady, VnpuError

SWITCHES = [f"0000:{bus:02x}:00.0" for bus in range(5, 9)]


def apply_shares(rig, *shares):
    slices = [{"name": f"s{number}", "card": CARD, "share": share} for number, share in enumerate(shares)]
    rig.run("apply", rig.spec(slices=slices))


def test_a_vgpu_vf_is_never_rebound_and_is_unmanaged(rig):
    rig.vgpu()
    row, domain = rig.cut("a", "--via", "mdev", "--memory", "30G"), rig.domain()
    rig.run("attach-slice", "vm", "a")
    assert (row["specification"]["template"], row["share"], rig.kernel.writes) == (
        "H100-40C",
        50,
        [("current_vgpu_type", "12")],
    )
    assert "managed='no'" in domain.XMLDesc() and rig.kernel.driver(row["topology"]["path"]) == "nvidia"


def test_mig_instances_are_placed_together_and_each_opens_only_its_own(rig):
    tool = rig.nvidia(mig=True)
    apply_shares(rig, 14, 28, 57)
    assert tool.instances == {6: 19, 4: 14, 0: 5}
    assert tool.compute_instances == {6: 0, 4: 1, 0: 3} and tool.opened == 0
    assert rig.json("card-info", CARD)["mig_devices"][0] == "4g.40gb MIG-00000001"
    nodes = [node["path"].removeprefix("/dev/") for node in rig.cdi("s1")["deviceNodes"]]
    assert nodes == ["nvidia3", "nvidiactl", "nvidia-uvm", "nvidia-caps/nvidia-cap50", "nvidia-caps/nvidia-cap51"]


def test_a_lost_gpu_does_not_take_its_neighbour_with_it(rig):
    tool, other = rig.nvidia(mig=True), "0000:02:00.0"
    rig.kernel.add(other, "nvidia", ids="10de:2330", kind=0x030200)
    tool.handles[other] = fake_nvml.PEER
    assert rig.json("card-info", CARD)["links"] == [other]
    tool.lost.add(other)
    assert rig.cut("a", "--share", 14)["state"] == "available"
    with pytest.raises(DoesNotFit, match="GPU is lost"):
        rig.cut("b", "--share", 14, card=other)


def test_a_mig_instance_in_use_is_not_freed(rig):
    tool = rig.nvidia(mig=True)
    rig.cut("a", "--share", 100, "--via", "mig")
    tool.busy.add(0)
    with pytest.raises(VnpuError, match="quarantined"):
        rig.run("slice-delete", "a")
    assert tool.instances == {0: 0}


def test_mig_is_not_switched_on_unasked(rig):
    rig.nvidia(mig=False)
    with pytest.raises(NotReady, match="-mig 1"):
        rig.cut("a", "--share", 14)


def test_both_forms_of_libvirts_mdev_names_give_the_uuid():
    devices = [path.read_text() for path in sorted(samples.path("nodedev").glob("*.xml"))]
    found = capabilities.read_topology(samples.path("capabilities/intel-e5649.xml").read_text(), devices).mdevs
    assert len(found) == 2 and "3627463d-b7f0-4fea-b468-f1da537d301b" in found and {len(uuid) for uuid in found} == {36}


@pytest.mark.parametrize(
    ("set_up", "share", "label"), [(nvidia_mdev, 25, "GRID T4-4Q"), (lambda rig: rig.vgpu(), 25, "NVIDIA H100-20C")]
)
def test_a_share_gets_a_class_that_has_cuda_until_the_gpu_is_full(rig, set_up, share, label):
    set_up(rig)
    labels = {row["name"]: row["label"] for row in rig.json("template-list", CARD)}
    rows = [rig.cut(f"s{number}", "--share", share) for number in range(4)]
    assert [(labels[row["specification"]["template"]], row["share"]) for row in rows] == [(label, share)] * 4
    with pytest.raises(DoesNotFit):
        rig.cut("more", "--share", 1)


def test_a_second_size_is_refused_before_anything_is_tried(rig):
    rig.vgpu()
    rig.cut("a", "--share", 25)
    with pytest.raises(DoesNotFit, match="no room for another of that size"):
        rig.run("slice-create", "b", "--card", CARD, "--template", "H100-40C", "--dry-run")


@pytest.mark.parametrize("name", ["nvidia-227", "GRID T4-4A", "T4-4A", "grid_t4-4a"])
def test_an_mdev_type_is_known_by_each_of_its_names(rig, name):
    nvidia_mdev(rig)
    assert rig.cut("a", "--template", name)["specification"]["template"] == "nvidia-227"
    with pytest.raises(BadInput, match="It has: GRID T4-2B"):
        rig.cut("b", "--template", "4A")


@pytest.mark.parametrize(
    ("name", "size", "computes"),
    [("A100-1-5CME", 5, True), ("T4-1B4", 1, False), ("RTX6000-Ada-12Q", 12, True), ("M60-0B", 0.5, False)],
)
def test_without_nvml_a_types_name_gives_its_size_and_class(rig, monkeypatch, name, size, computes):
    monkeypatch.setitem(fake_nvml.VGPU_TYPES, 14, (name, size))
    rig.vgpu()
    rig.programs["NVML"].handles.clear()
    assert {row["name"]: row["memory"] for row in rig.json("template-list", CARD)}[name] == size * (1 << 30)
    assert (rig.cut("a", "--share", 0.5)["specification"]["template"] == name) == computes


def test_mig_says_how_many_decoders_each_size_has(rig):
    rig.nvidia(mig=True)
    granted = rig.cut("a", "--decoders", 3)["specification"]
    assert (granted["template"], granted["video"]["decoders"]) == ("3g.40gb", 3)
    assert rig.cut("b", "--template", "MIG 1g.10gb")["specification"]["video"]["decoders"] == 1


@pytest.mark.parametrize("mode", ["MIG is on", "Prohibited", "vGPU manager"])
def test_a_container_is_refused_a_whole_gpu_on_which_it_could_not_compute(rig, mode):
    if mode == "vGPU manager":
        nvidia_mdev(rig)
    else:
        rig.nvidia(mig=mode == "MIG is on").compute_mode = pynvml.NVML_COMPUTEMODE_PROHIBITED
    with pytest.raises(NotReady, match=mode):
        rig.container(card=CARD)
    assert rig.give().XMLDesc().count("<hostdev") == 1


def test_a_driver_that_awaits_a_reboot_serves_no_new_container_and_leaves_the_old(rig):
    tool = rig.nvidia()
    rig.container(card=CARD)
    tool.is_older_than_library = True
    assert [row["state"] for row in rig.json("slice-list")] == ["available"]
    rig.container(card=CARD)
    rig.kernel.add("0000:02:00.0", "nvidia", ids="10de:2330", kind=0x030200)
    with pytest.raises(NotReady, match="NVML/RM version mismatch"):
        rig.container("d", card="0000:02:00.0")


def test_without_nvml_a_container_still_gets_a_whole_gpu(rig, monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    rig.nvidia()
    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    rig.container(card=CARD)
    (given,) = rig.json("slice-list")
    assert "nvidia3" in rig.nodes(given["name"])


def test_the_nodes_that_no_program_has_made_yet_are_made_or_missed(rig):
    rig.nvidia()
    (rig.dev / "nvidia-uvm").unlink()
    with pytest.raises(NotReady, match="/dev/nvidia-uvm"):
        rig.container(card=CARD)
    rig.programs["nvidia-modprobe"] = lambda *given: (rig.dev / "nvidia-uvm").touch() if "-u" in given else None
    rig.container(card=CARD)
    assert "nvidia-uvm" in rig.nodes("c")


@pytest.mark.parametrize("generator", ["works", "fails", None])
def test_a_container_gets_the_drivers_libraries(rig, generator):
    mount = {"hostPath": "/usr/lib64/libcuda.so.570.1", "containerPath": "/usr/lib64/libcuda.so.570.1"}
    hook = {
        "hookName": "createContainer",
        "path": "/usr/bin/nvidia-cdi-hook",
        "args": ["nvidia-cdi-hook", "update-ldcache"],
    }

    def generate(*_):
        if generator == "fails":
            raise VnpuError("nvidia-ctk failed: error visiting device: GPU is lost")
        others = [{"name": "all", "containerEdits": {"deviceNodes": [{"path": "/dev/nvidia7"}]}}]
        return fake_vendors.answer(
            json.dumps({"devices": others, "containerEdits": {"mounts": [mount], "hooks": [hook]}})
        )

    cache = {
        "libcuda.so.1 (libc6,x86-64)": "lib64",
        "libcuda.so.1 (libc6)": "lib32",
        "libcudart.so.12 (libc6,x86-64)": "lib64",
    }
    listing = "".join(f"\t{entry} => /usr/{folder}/{entry.split()[0]}\n" for entry, folder in cache.items())
    rig.nvidia()
    rig.programs |= {"ldconfig": lambda *_: fake_vendors.answer(listing)} | (
        {"nvidia-ctk": generate} if generator else {}
    )
    rig.container(card=CARD)
    edits = rig.cdi("c")
    assert rig.nodes("c") == ["nvidia3", "nvidiactl", "nvidia-uvm"]
    if generator == "works":
        assert (edits["mounts"][1:], edits["hooks"]) == ([mount], [hook])
    else:
        libraries = [(own["hostPath"], own["containerPath"]) for own in edits["mounts"] if ".so" in own["hostPath"]]
        assert libraries == [("/usr/lib64/libcuda.so.1", "/usr/local/nvidia/lib64/libcuda.so.1")]
        assert edits["env"] == ["LD_LIBRARY_PATH=/usr/local/nvidia/lib64"]


@pytest.mark.parametrize("how", ["by address", "by alias", "three by alias", "not"])
def test_a_boards_switches_go_to_a_vm_with_its_gpus(rig, how):
    rig.nvidia()
    for address in SWITCHES:
        rig.kernel.add(address, "nvidia-nvswitch", ids="10de:22a3", kind=0x068000, group=14)
    rig.settings(aliases=[{"name": "switch", "vendor_id": "10de", "product_id": "22a3"}])
    named = [CARD, *SWITCHES * (how == "by address")]
    vm = {"name": rig.domain().name(), "existing": True, "slices": [{"name": f"s{at[6]}", "card": at} for at in named]}
    vm |= {"properties": {"pci_passthrough:alias": f"switch:{3 if 'three' in how else 4}"}} if "alias" in how else {}
    if "three" in how:
        with pytest.raises(DoesNotFit, match="IOMMU group 14"):
            rig.run("apply", rig.spec(vms=[vm]))
        return
    warnings = rig.json("apply", rig.spec(vms=[vm]))["warnings"]
    assert any("lacks the NVSwitches" in warning for warning in warnings) == (how == "not")
    assert set(map(rig.kernel.driver, SWITCHES)) == {"nvidia-nvswitch" if how == "not" else "vfio-pci"}
