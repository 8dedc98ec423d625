"""Guests that live wholly in an initramfs."""

import subprocess


def pack(tree, archive):
    with archive.open("wb") as output:
        subprocess.run("find . | cpio --quiet -o -H newc", shell=True, cwd=tree, stdout=output, check=True)
