"""Ascend: npu-smi's recorded output, and each family over a stand-in."""

import pytest

from tests.support import fake_vendors, samples
from tests.support.rig import CARD, URI
from vnpu.drivers import npu_smi, nvidia_vgpu
from vnpu.manager import Manager, guest_setup
from vnpu.runtime import query
from vnpu.types.errors import BadInput, DoesNotFit, NotReady, VnpuError
from vnpu.types.spec import ContainerSpec, Image, SliceSpec, Spec

PARSERS = {
    "npu-smi-create-vnpu": lambda output: npu_smi.check_success(output, "create-vnpu") or True,
    "npu-smi-info-vnpu": npu_smi.parse_usage,
    "npu-smi-info": npu_smi.parse_info,
    "npu-smi-m": npu_smi.parse_mapping,
    "npu-smi-template-info": npu_smi.parse_templates,
    "npu-smi-topo": npu_smi.parse_links,
}


def read(name):
    return PARSERS[name.partition("_")[0]](samples.path(f"vendor/{name}.txt").read_text())


def templates_of(rig):
    return [row["specification"]["template"].removeprefix("vnpu-") for row in rig.json("slice-list")]


def apply_shares(rig, *shares):
    rig.run(
        "apply", rig.spec(slices=[{"name": f"s{n}", "card": CARD, "share": share} for n, share in enumerate(shares)])
    )


@samples.each("vendor/npu-smi*.txt")
def test_every_recording_is_read(sample):
    assert read(sample.stem)


def test_the_recordings_give_the_right_values():
    assert [(*chip[:2], chip.logic_id, chip.address) for chip in read("npu-smi-info_310p3x2_25.5.1")] == [
        (4, 0, 0, "0000:81:00.0"),
        (5, 0, 1, "0000:85:00.0"),
    ]
    assert read("npu-smi-info_310p3_in-container")[0][:2] == (32768, 0)
    assert read("npu-smi-info_310_21.0.4")[1][:3] == (6, 1, "0000:8a:00.0")
    assert read("npu-smi-info_910b3x8_24.1")[7][:5] == (7, 0, "0000:42:00.0", "910B3", "OK")
    assert read("npu-smi-info_910b3x8_24.1")[0].gauges == (0, 3318 << 20, 64 << 30, 43, 101.8)
    assert read("npu-smi-info_310p3x2_25.5.1")[0].gauges == (0, 1848 << 20, 21525 << 20, 37, None)
    assert read("npu-smi-m_910b4") == {(0, 0): 0, (1, 0): 1} and len(read("npu-smi-m_310_21.0.4")) == 4
    table = read("npu-smi-template-info_310p3")
    assert table == {
        name: dict(zip(fake_vendors.RESOURCES, row, strict=True)) for name, row in fake_vendors.TEMPLATES_310P.items()
    }
    assert read("npu-smi-template-info_910b4-1")["vir05_1c_16g"]["Memory"] == 16
    usage = read("npu-smi-info-vnpu_a2-32g_two")
    assert (usage.total["Memory"], "PNGD" in usage.total, list(usage.vnpus), usage.busy) == (
        32,
        False,
        [100, 101],
        {100},
    )
    assert len(read("npu-smi-topo_910b3x8")) == 56


@pytest.mark.parametrize("parse", [*PARSERS.values(), nvidia_vgpu.parse_creatable])
def test_an_unknown_layout_is_an_error_that_quotes_it(parse):
    with pytest.raises(VnpuError, match="Something else entirely"):
        parse("+------+\n| Something else entirely | 1 |\n+------+\n")


@pytest.mark.parametrize("mode", ["docker", "VM"])
@pytest.mark.parametrize(
    ("shares", "templates"),
    [((50, 50), ["vir04", "vir04_3c"]), ((25, 25, 50), ["vir02", "vir02", "vir04_3c"]), ((10, 30), ["vir01", "vir04"])],
)
def test_a_310p_is_cut_by_all_of_its_resources(rig, mode, shares, templates):
    rig.ascend(mode)
    apply_shares(rig, *shares)
    assert templates_of(rig) == templates
    assert [row["asked"]["share"] for row in rig.json("slice-list")] == list(shares)


def test_templates_are_chosen_together_and_a_shortfall_is_named(rig):
    rig.ascend()
    apply_shares(rig, 50, 25, 12.5, 12.5)  # Alone, the first two would take six of the seven AI CPUs.
    assert templates_of(rig) == ["vir04", "vir02_1c", "vir01", "vir01"]
    rig.run("delete", rig.folder / "spec.yaml")
    rig.cut("a", "--template", "vir04")
    assert {row["name"]: row["fits"] for row in rig.json("template-list", CARD)}["vir01"] == 3
    with pytest.raises(DoesNotFit, match=r"needs 4 of AICPU, 2 of VENC \(as vir04\), and the card .* has 3, 1 free"):
        rig.cut("b", "--template", "vir04")


def test_templates_come_from_the_card_and_its_free_figure_is_not_believed(rig):
    tool = rig.ascend()
    tool.templates, tool.totals = {"vir10_3c_16g": (10, 16, 3, 4, 0, 12, 0, 1, 2)}, (20, 32, 6, 9, 0, 24, None, 2, 4)
    apply_shares(rig, 50, 50)
    assert tool.vnpus == {132: "vir10_3c_16g", 133: "vir10_3c_16g"}


def test_a_vnpu_is_renamed_for_its_container_and_a_whole_chip_is_not(rig):
    rig.ascend()
    rig.cut("a", "--share", 25)
    nodes = {node["path"]: node["hostPath"] for node in rig.cdi("a")["deviceNodes"]}
    assert nodes.pop("/dev/davinci132") == str(rig.dev / "vdavinci132")
    assert list(nodes) == ["/dev/davinci_manager", "/dev/devmm_svm", "/dev/hisi_hdc"]
    rig.run("slice-delete", "a")
    rig.cut("b", "--share", 100)
    assert [node["path"] for node in rig.cdi("b")["deviceNodes"]] == ["/dev/davinci2", *nodes]


def test_others_vnpus_are_counted_and_kept_and_an_idle_one_of_ours_is_kept_too(rig):
    tool = rig.ascend()
    tool.vnpus[132] = "vir04"
    assert rig.cut("a", "--share", 50)["specification"]["instance"] == "133"
    for command in (["restore"], ["card-list"]):
        rig.run(*command)
    assert tool.vnpus == {132: "vir04", 133: "vir04_3c"}
    tool.busy.add(133)
    with pytest.raises(VnpuError, match="quarantined"):
        rig.run("slice-delete", "a")
    tool.busy.clear()
    rig.run("slice-delete", "a")
    assert tool.vnpus == {132: "vir04"}
    with pytest.raises(DoesNotFit):
        rig.cut("whole", "--share", 100)


def test_a_chip_in_critical_health_is_out_of_service(rig):
    tool = rig.ascend()
    rig.cut("a", "--share", 25)
    tool.chips[0].health = "Critical"
    assert "critical" in rig.json("slice-info", "a")["problem"]
    with pytest.raises(DoesNotFit, match="critical"):
        rig.cut("b", "--share", 25)


def test_the_mode_changes_only_when_asked_and_only_without_vnpus(rig):
    tool = rig.ascend()
    for_vm = rig.spec(
        vms=[{"name": rig.domain().name(), "existing": True, "slices": [{"name": "v", "card": CARD, "share": 50}]}]
    )
    with pytest.raises(NotReady, match="run `vnpu host-mode vm`"):
        rig.run("apply", for_vm)
    rig.cut("a", "--share", 25)
    with pytest.raises(DoesNotFit, match="slice 'a'"):
        rig.run("host-mode", "vm")
    with pytest.raises(BadInput, match="serves only containers"):
        rig.run("attach-slice", "vm", "a")
    rig.run("slice-delete", "a")
    assert "vnpu-mode" not in tool.changes
    rig.run("host-mode", "vm")
    rig.kernel.offer_mdevs(CARD, *fake_vendors.mdev_types())
    rig.run("apply", for_vm)
    assert rig.json("host-mode") == {"mode": "vm"}
    assert f"<address uuid='{rig.json('slice-info', 'v')['specification']['instance']}'/>" in rig.run("dumpxml", "vm")


def test_what_a_card_cannot_do_is_refused_with_the_reason(rig):
    rig.ascend()
    apply_shares(rig, 25)
    for arguments, error, said in (
        (["apply", rig.spec(slices=[{"name": "s0", "card": CARD, "share": 50}])], BadInput, "cannot change it"),
        (["card-set", CARD, "--policy", "native"], BadInput, "its own driver fixes"),
        (["slice-create", "b", "--from", "s0", "--share", 50], BadInput, "cannot be cut again"),
        (["slice-create", "b", "--card", CARD, "--share", 60], DoesNotFit, "no vnpu size above 50% and 12GiB"),
        (["slice-create", "b", "--card", CARD, "--template", "vir08"], BadInput, "It has: vir01, vir02"),
        (["slice-create", "b", "--card", CARD, "--share", 10, "--vlan", 5], BadInput, "for a NIC's VF"),
    ):
        with pytest.raises(error, match=said):
            rig.run(*arguments)


def test_in_a_guest_a_real_card_is_found_by_its_port_and_cut_by_the_same_driver(rig):
    rig.ascend()
    rig.kernel.add("0000:05:00.0", behind=["0000:00:02.3"])
    wanted = Spec(containers=(ContainerSpec("c", Image("name", "app"), SliceSpec("c", card="whole", share=250)),))
    found = guest_setup._with_real_cards(Manager(rig.layout, URI), wanted, {"whole": "0000:00:02.3"})
    assert found.containers[0].slice == SliceSpec("c", card="0000:05:00.0", share=250)


def test_a_chip_never_gets_the_node_of_its_logic_id(rig):
    tool = rig.ascend()
    (rig.dev / "davinci0").touch()  # Another card's, which makes this one's logic id 1.
    rig.cut("a", "--share", 100)
    assert [node["path"] for node in rig.cdi("a")["deviceNodes"] if node["path"][-1].isdigit()] == ["/dev/davinci2"]
    rig.run("slice-delete", "a")
    tool.info_phyid_remap = lambda *_: "This device does not support querying phyid-remap."
    with pytest.raises(NotReady, match="could get another card's"):
        rig.cut("a", "--share", 100)


@pytest.mark.parametrize("family", fake_vendors.FAMILIES)
def test_each_family_gives_a_container_its_own_nodes(rig, family):
    chips = rig.ascend(family=family, cards=2).chips
    rig.cut("a", "--share", 100, card=chips[-1].address)
    own = [f"davinci{chip.node}" for chip in chips if chip.address == chips[-1].address]
    assert [node for node in rig.nodes("a") if node[-1].isdigit()] == own


@pytest.mark.parametrize(("family", "linked"), [("310P", []), ("910B", [2]), ("A3", [2, 3, 4]), ("950", [2])])
def test_links_are_read_in_each_layout(rig, family, linked):
    rig.ascend(family=family, cards=3)
    assert rig.json("card-info", CARD)["links"] == [f"0000:{bus:02x}:00.0" for bus in linked]


def test_a_910a_is_cut_though_a_template_takes_half_a_png_decoder(rig):
    tool = rig.ascend(family="910A")
    assert [row["name"] for row in rig.json("template-list", CARD) if row["via"] == "vnpu"] == list(tool.templates)
    rig.cut("a", "--template", "VIR02")
    assert tool.vnpus == {132: "vir02"}


def test_a_duos_chips_are_filled_in_turn_or_given_whole(rig):
    first, second = rig.ascend(family="300I Duo").chips
    assert rig.cut("chip", "--share", 50)["specification"]["template"] == "chip"
    rig.cut("a", "--template", "vir04")
    assert (first.vnpus, second.vnpus) == ({}, {148: "vir04"})
    assert (rig.nodes("chip")[0], rig.nodes("a")[0]) == ("davinci2", "davinci148")
    with pytest.raises(DoesNotFit):
        rig.cut("b", "--share", 50)
    assert {row["state"] for row in rig.json("slice-list")} == {"available"}
    assert rig.json("card-info", CARD)["memory"] == 96 << 30


def test_a_share_of_a_duo_is_as_well_equipped_as_that_of_one_chip(rig):
    chips = rig.ascend(family="300I Duo").chips
    for name in "abcd":
        rig.cut(name, "--share", 25)
    assert [sorted(chip.vnpus.values()) for chip in chips] == [["vir04", "vir04_3c"]] * 2


@pytest.mark.parametrize("health", [None, "Critical"])
def test_a_sick_chip_takes_no_other_with_it(rig, health):
    sick, well, *_ = rig.ascend(family="300I Duo", cards=2).chips
    sick.health = health
    rig.cut("a", "--template", "vir04")
    rig.cut("b", "--share", 25, card="0000:02:00.0")
    assert (sick.vnpus, list(well.vnpus.values())) == ({}, ["vir04"])


def test_in_a_guest_a_card_is_cut_though_its_mode_cannot_be_asked(rig):
    rig.ascend().is_in_vm = True
    rig.cut("a", "--share", 25)
    assert rig.nodes("a")[0] == "davinci132"
    with pytest.raises(VnpuError, match="cannot be executed on a VM"):
        rig.run("slice-delete", "a"), rig.run("host-mode", "vm")


@pytest.mark.parametrize(("family", "cause"), [("910A", "SMP mode.*AMP"), ("A3", "says: This device does not support")])
def test_a_refusal_has_the_vendors_own_cause(rig, family, cause):
    rig.ascend(family=family).is_smp = True
    with pytest.raises(NotReady, match=cause):
        rig.cut("a", "--share", 25)
    assert rig.cut("whole", "--share", 100)["state"] == "available"


@pytest.mark.parametrize("own", [None, "/opt/app"])
def test_a_container_finds_the_drivers_libraries_wherever_they_are_installed(rig, own):
    rig.ascend(family="910B")
    folders = [rig.folder / "opt/driver/lib64" / part for part in ("common", "driver")]
    for folder in (*folders, rig.dev / "uburma"):
        folder.mkdir(parents=True)
    (rig.dev / "dvpp_cmdlist").touch(), (rig.dev / "uburma/udma0").touch()
    (rig.folder / "ascend_install.info").write_text(f"UserName=root\nDriver_Install_Path_Param={rig.folder}/opt\n")
    asked = rig.container(card=CARD, share=25, env=own and {"LD_LIBRARY_PATH": own})
    assert f"--env=LD_LIBRARY_PATH={':'.join(map(str, filter(None, (*folders, own))))}" in asked
    assert {"dvpp_cmdlist", "uburma/udma0"} <= set(rig.nodes("c"))
    assert set(map(str, folders)) <= {mount["containerPath"] for mount in rig.cdi("c")["mounts"]}
    assert not own or f"--volume={folders[0]}:{folders[0]}:ro" in asked  # CDI would replace the container's own.


@pytest.mark.parametrize("mode", ["docker", "VM"])
def test_a_slice_asks_for_video_engines_and_is_told_of_them(rig, mode, monkeypatch):
    rig.ascend(mode)
    video = {"decoders": 12, "encoders": 3, "jpeg_decoders": 16}
    granted = rig.cut("a", "--share", 50, "--decoders", 7)["specification"]
    assert (granted["template"].removeprefix("vnpu-"), granted["video"]) == ("vir04_4c_dvpp", video)
    with pytest.raises(DoesNotFit):
        rig.cut("b", "--encoders", 1)
    with pytest.raises(DoesNotFit, match="no such size with 13 decoders"):
        rig.cut("b", "--decoders", 13)
    assert rig.cut("b", "--share", 50)["specification"]["video"]["decoders"] == 0
    if mode == "docker":
        monkeypatch.setattr(query, "DEVICES_FOLDER", rig.layout.slices)
        assert query.slice_info("a")["specification"]["video"] == video
