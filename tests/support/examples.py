"""The worked examples in domains/. Run this module to write their XML again."""

from tests.support import sysfs_tree
from tests.support.imagined import HOST, built, plan, xml_of
from tests.support.machine import CHECKOUT
from vnpu.config.spec_file import load_spec

EXAMPLES = sorted((CHECKOUT / "domains").glob("*.yaml"))


def host_for(example):
    make = {"gpu": sysfs_tree.gpu_server, "kunpeng": sysfs_tree.kunpeng}.get(example.stem.partition("-")[0])
    return built(make) if make else HOST


if __name__ == "__main__":
    for item in EXAMPLES:
        item.with_suffix(".xml").write_text(xml_of(plan(load_spec(item), host_for(item))))
