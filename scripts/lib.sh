# shellcheck shell=bash
# Set-up shared by quickstart and test. Each function does nothing if its work is done.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
pins=$root/tests/pins
versioned_pythons=(python3.14 python3.13 python3.12 python3.11)
export PATH=$venv/bin:$PATH:/usr/sbin:/sbin
# shellcheck source=scripts/packages.sh
. "$root/scripts/packages.sh"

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

find_python() {
    local python
    # The system's own first: other users can read it, and its headers come as a package.
    for python in /usr/bin/python3 python3 "${versioned_pythons[@]}"; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2> /dev/null; then
            command -v "$python"
            return
        fi
    done
    return 1
}

# Arguments: pairs of a folder, which need not exist yet, and the MiB that will be written to it.
check_free_space() {
    local folder device free
    local -A needed
    while [ $# != 0 ]; do
        folder=$1
        while [ ! -e "$folder" ]; do folder=$(dirname "$folder"); done
        read -r free device < <(df --block-size=1M --output=avail,target "$folder" | tail -1)
        needed[$device]=$((${needed[$device]:-0} + $2))
        [ "$free" -ge "${needed[$device]}" ] ||
            not_ready "Set-up needs ${needed[$device]} MiB on $device, which has $free MiB free. Make room there."
        shift 2
    done
}

# Argument: how many packages are to be installed.
check_machine() {
    local cache=${XDG_CACHE_HOME:-$HOME/.cache}/vnpu needs=()
    [ "$(id -u)" != 0 ] || cache=/var/cache/vnpu
    printf '%s\n' 5.11 "$(uname -r)" | sort --check=quiet --version-sort ||
        not_ready "vnpu needs Linux 5.11 or later, and this is $(uname -r). Boot a newer kernel."
    ! command -v unshare > /dev/null || unshare --user true 2> /dev/null ||
        not_ready "vnpu's sandbox needs user namespaces, which this user cannot make. Set the sysctls" \
            "user.max_user_namespaces above 0 and, where it exists, kernel.unprivileged_userns_clone to 1."
    needs+=(/usr $(($1 * 50)))
    [ -d "$venv" ] || needs+=("$venv" 600)
    compgen -G "$cache/images-*" > /dev/null || needs+=("$cache" 2000 "${TMPDIR:-/tmp}" 1000)
    check_free_space "${needs[@]}"
}

# Arguments: an environment, the stamp of this install, what the stamp should say, then pip's arguments.
install_once() {
    local folder=$1 stamp=$1/$2 wanted=$3 python
    shift 3
    [ "$(cat "$stamp" 2> /dev/null)" != "$wanted" ] || return 0
    say "Installing into $folder"
    python=$(find_python) || not_ready "vnpu needs Python 3.11 or later. Install it, then run this script again."
    [ -x "$folder/bin/pip" ] || "$python" -m venv "$folder"
    "$folder/bin/pip" install --quiet "$@" >&2
    echo "$wanted" > "$stamp"
}

make_venv() {
    install_once "$venv" installed "$(cat "$root/pyproject.toml")" --editable "$root"
    python "$root/shims/build.py"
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

install_security_rules() {
    vnpu install-rules --dry-run --json | grep -q '"changed": true' || return 0
    as_root env PYTHONDONTWRITEBYTECODE=1 "$venv/bin/vnpu" install-rules
}

# Arguments: a command. It runs as this user, in the group that may open /dev/kvm.
with_kvm() {
    local user
    user=$(id -un)
    if [ -w /dev/kvm ] || [ "$(stat --format=%G:%a /dev/kvm 2> /dev/null)" != kvm:660 ] ||
        ! command -v sudo > /dev/null; then
        "$@"
        return
    fi
    [[ " $(id -Gn "$user") " = *" kvm "* ]] || as_root usermod --append --groups kvm "$user"
    # A new group counts only from the next login. sudo lowers the limit on core files, and libvirt then starts no VM.
    sudo --preserve-env prlimit --core=0:unlimited setpriv --reuid="$user" --regid="$(id -g)" --init-groups \
        env HOME="$HOME" USER="$user" LOGNAME="$user" "$@"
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
