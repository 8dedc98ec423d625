import os
import subprocess

import pytest

from tests.support.workloads import run_podman
from vnpu.host.machine import find_layout
from vnpu.provision.images import ensure


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(scope="session")
def images():
    return ensure(find_layout().cache, print)


@pytest.fixture(scope="session")
def own_image(images, tmp_path_factory):
    yield from imported(images, tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="session")
def own_image_without_usr(images, tmp_path_factory):
    """An emulated guest takes minutes to load the whole one. /usr can reach it as a volume."""
    yield from imported(images, tmp_path_factory.mktemp("small"), "--exclude=./usr/*")


def imported(images, folder, *tar_options):
    """A user's image in podman's store, with a command, a user and a PYTHONPATH of its own."""
    name, tarball = f"localhost/vnpu-test-{os.getpid()}-{folder.name}", folder / "root.tar"
    subprocess.run(["tar", "-cf", tarball, *tar_options, "--directory", images.container_root, "."], check=True)
    changes = ['CMD ["python3", "/job/classify.py"]', "ENV PYTHONPATH=/own/lib", "ENV PATH=/usr/bin", "USER 1234"]
    run_podman("import", *(f"--change={change}" for change in changes), tarball, name)
    tarball.unlink()
    yield name
    run_podman("rmi", name)
