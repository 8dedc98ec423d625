# shellcheck shell=bash
# Set-up shared by quickstart and test. Each function does nothing if its work is done.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
pins=$root/tests/pins
export PATH=$venv/bin:$PATH:/usr/sbin:/sbin

say() { printf '==> %s\n' "$*" >&2; }
not_ready() { printf 'error: %s\n' "$*" >&2; exit 5; }

as_root() {
    say "As root: $*"
    if [ "$(id -u)" = 0 ]; then
        "$@" >&2
    elif command -v sudo > /dev/null; then
        sudo "$@" >&2
    else
        not_ready "sudo is not installed. Run that command as root, then run this script again."
    fi
}

install_with_apt() {
    local qemu=qemu-system-x86 package missing=()
    [ "$(uname -m)" != aarch64 ] || qemu=qemu-system-arm
    for package in "$qemu" qemu-utils libvirt-daemon-system libvirt-daemon-driver-qemu libvirt-clients libvirt-dev \
        podman runc netavark iptables slirp4netns fuse-overlayfs uidmap bubblewrap libseccomp2 \
        mmdebstrap debian-archive-keyring e2fsprogs squashfs-tools xorriso python3-venv python3-dev gcc pkg-config "$@"; do
        dpkg-query --show --showformat='${Status}' "$package" 2> /dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    [ ${#missing[@]} != 0 ] || return 0
    # One unreachable third-party source is no reason to stop.
    as_root apt-get update -qq || say "Some package lists could not be updated"
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}"
}

install_with_dnf() {
    local package missing=()
    for package in qemu-kvm qemu-img libvirt-daemon-kvm libvirt-client libvirt-devel podman bubblewrap libseccomp \
        mmdebstrap debian-keyring e2fsprogs squashfs-tools xorriso python3-devel gcc pkgconf-pkg-config "$@"; do
        rpm --query --whatprovides --quiet "$package" || missing+=("$package")
    done
    # Not strict: only the guest image needs mmdebstrap, and not every release has it.
    [ ${#missing[@]} = 0 ] || as_root dnf install -y --setopt=strict=0 "${missing[@]}"
}

# Arguments: more packages, named alike by apt and dnf.
install_packages() {
    if [ -f /etc/debian_version ]; then
        install_with_apt "$@"
    elif command -v dnf > /dev/null; then
        install_with_dnf "$@"
    else
        say "Neither apt nor dnf is here. Install what README.md lists; \`vnpu doctor\` names what is missing."
    fi
}

find_python() {
    local python
    # The system's own first: other users can read it, and its headers were just installed.
    for python in /usr/bin/python3 python3 python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2> /dev/null; then
            echo "$python"
            return
        fi
    done
    not_ready "vnpu needs Python 3.11 or later. Install it, then run this script again."
}

# Arguments: an environment, the stamp of this install, what the stamp should say, then pip's arguments.
install_once() {
    local folder=$1 stamp=$1/$2 wanted=$3 python
    shift 3
    [ "$(cat "$stamp" 2> /dev/null)" != "$wanted" ] || return 0
    say "Installing into $folder"
    python=$(find_python)
    [ -x "$folder/bin/pip" ] || "$python" -m venv "$folder"
    "$folder/bin/pip" install --quiet "$@" >&2
    echo "$wanted" > "$stamp"
}

make_venv() {
    install_once "$venv" installed "$(cat "$root/pyproject.toml")" --editable "$root"
    # As pip does for a wheel. Where Python may not write bytecode, each command would compile it all again.
    python -m compileall -q "$root/vnpu"
}

# The same environment with every package at its pin. Argument: an extra of pyproject.toml.
make_pinned_venv() {
    local wanted
    wanted=$(cat "$root/pyproject.toml" "$pins/build.in" "$pins/dev.txt")
    install_once "$venv" installed-build "$wanted" --constraint "$pins/dev.txt" --requirement "$pins/build.in"
    install_once "$venv" "installed-$1" "$wanted" --constraint "$pins/dev.txt" --no-build-isolation \
        --editable "${root}[$1]"
    cp "$root/pyproject.toml" "$venv/installed"  # So make_venv has nothing to install.
    make_venv
}

start_libvirtd_directly() {
    if [ ! -e /dev/kvm ] || [ -n "$(find /dev/kvm -perm -g=rw)" ]; then
        as_root libvirtd --daemon
        return
    fi
    # libvirt finds KVM as root, cannot use it as QEMU's user, and so probes QEMU again at every
    # call, for minutes. The device is left as it is, and hidden from this daemon alone.
    say "Only root may open /dev/kvm, so VMs will be emulated"
    [ -e /run/vnpu-no-kvm ] || as_root mknod -m 600 /run/vnpu-no-kvm c 1 3
    as_root unshare --mount --propagation slave sh -c 'mount --bind /run/vnpu-no-kvm /dev/kvm && libvirtd --daemon'
}

start_libvirt() {
    # Other users get a session daemon, which libvirt starts by itself.
    [ "$(id -u)" = 0 ] || return 0
    ! virsh --connect qemu:///system version > /dev/null 2>&1 || return 0
    if [ ! -d /run/systemd/system ]; then
        kill -0 "$(cat /run/virtlogd.pid 2> /dev/null)" 2> /dev/null || as_root virtlogd --daemon
        start_libvirtd_directly
    elif systemctl cat virtqemud.socket > /dev/null 2>&1; then
        as_root systemctl start virtqemud.socket virtlogd.socket
    else
        as_root systemctl start libvirtd
    fi
    for _ in $(seq 60); do
        ! virsh --connect qemu:///system version > /dev/null 2>&1 || return 0
        sleep 1
    done
    not_ready "libvirt did not start. Run libvirtd in a terminal to see why."
}
