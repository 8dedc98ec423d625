"""A build backend that needs no network, so that pip can install a copy of vnpu's source without hatchling."""

import zipfile
from pathlib import Path

PROJECT = '[build-system]\nrequires = []\nbuild-backend = "ansible_wheel"\nbackend-path = ["."]\n'
_RELEASE = "vnpu-0"
_METADATA = {
    "METADATA": "Metadata-Version: 2.1\nName: vnpu\nVersion: 0\n",
    "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "entry_points.txt": "[console_scripts]\nvnpu = vnpu.cli.main:main\n",
    "RECORD": "",
}


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None, source=Path()):
    name = f"{_RELEASE}-py3-none-any.whl"
    with zipfile.ZipFile(Path(wheel_directory, name), "w") as wheel:
        for file in sorted((source / "vnpu").rglob("*")):
            if file.is_file():
                wheel.write(file, file.relative_to(source))
        for file, text in _METADATA.items():
            wheel.writestr(f"{_RELEASE}.dist-info/{file}", text)
    return name
