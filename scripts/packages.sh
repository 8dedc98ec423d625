# shellcheck shell=bash
# The system's packages, for lib.sh. What is missing is installed, and nothing is ever removed.

apt_packages() {
    if [ "$(uname -m)" = aarch64 ]; then echo qemu-system-arm ipxe-qemu; else echo qemu-system-x86; fi
    echo qemu-utils libvirt-daemon-system libvirt-daemon-driver-qemu libvirt-clients libvirt-dev \
        podman runc iptables slirp4netns fuse-overlayfs uidmap bubblewrap libseccomp2 libstdc++6 \
        mmdebstrap debian-archive-keyring e2fsprogs squashfs-tools xorriso gcc pkg-config
}
apt_packages_if_offered=(netavark passt)  # Newer podmans need them, and older releases lack them.
apt_python_parts=(venv dev)

# Docker's containerd.io provides runc, and Proxmox's pve-qemu-kvm provides QEMU. Debian's own would replace them.
apt_has() {
    : "${provided:=$(dpkg-query --show --showformat='${db:Status-Status} ${Package}, ${Provides}\n' |
        sed -n 's/^installed //p' | tr , '\n' | awk '{ print $1 }')}"
    grep -qxF "$1" <<< "$provided"
}

apt_offers() { LC_ALL=C apt-cache policy "^${1//./[.]}\$" 2> /dev/null | grep -c 'Candidate: [0-9]' > /dev/null; }

# One unreachable third-party source is no reason to stop.
apt_refresh() { as_root apt-get update -qq || say "Some package lists could not be updated"; }

apt_install() {
    local package possible=() install=(apt-get install -qq -y --no-install-recommends --no-remove)
    if "${install[@]}" --simulate "$@" > /dev/null 2>&1; then
        possible=("$@")
    else
        for package; do
            if "${install[@]}" --simulate "${possible[@]}" "$package" > /dev/null 2>&1; then
                possible+=("$package")
            else
                say "Left out: $package, which apt lacks, or could install only by removing another package." \
                    "\`apt-get install --simulate $package\` says which."
            fi
        done
    fi
    [ ${#possible[@]} = 0 ] || as_root env DEBIAN_FRONTEND=noninteractive "${install[@]}" "${possible[@]}"
}

dnf_packages() {
    echo qemu-kvm qemu-img libvirt-daemon-kvm libvirt-client libvirt-devel podman bubblewrap libseccomp libstdc++ \
        e2fsprogs squashfs-tools xorriso gcc pkgconf-pkg-config
}
dnf_packages_if_offered=(mmdebstrap debian-keyring)  # Only the demo's guest image needs them.
dnf_python_parts=(devel)

dnf_has() { rpm --query --whatprovides --quiet "$1"; }

dnf_offers() { [ -n "$(dnf --quiet repoquery --whatprovides "$1" 2> /dev/null)" ]; }

dnf_refresh() { :; }

# Red Hat and its kin keep libvirt-devel in a repository that is off. It is turned on for this command alone.
dnf_install() {
    local builder
    builder=$(dnf --quiet repolist --all | awk '$1 ~ /^(crb|codeready-builder-for-rhel-[0-9]+-[a-z0-9_]+-rpms)$/ { print $1 }')
    # Without --allowerasing, dnf stops rather than remove a package.
    as_root dnf install -y ${builder:+"--enablerepo=$builder"} "$@"
}

package_manager() {
    if command -v apt-get > /dev/null; then echo apt; elif command -v dnf > /dev/null; then echo dnf; fi
}

# Arguments: the manager, then more packages.
missing_packages() {
    local manager=$1 package python provided=
    local -n if_offered=${manager}_packages_if_offered parts=${manager}_python_parts
    for package in $("${manager}_packages") "${@:2}"; do "${manager}_has" "$package" || echo "$package"; done
    for package in "${if_offered[@]}"; do
        if ! "${manager}_has" "$package" && "${manager}_offers" "$package"; then echo "$package"; fi
    done
    python=$(packaged_python "$manager")
    for package in ${python:+"$python" "${parts[@]/#/$python-}"}; do "${manager}_has" "$package" || echo "$package"; done
}

# The name of the Python package that vnpu will run on. One from elsewhere has none, and brings its own headers.
packaged_python() {
    local python
    if python=$(find_python); then
        [[ $python != /usr/bin/* ]] || basename "$python"
        return
    fi
    for python in "${versioned_pythons[@]}"; do
        if "$1_offers" "$python"; then
            echo "$python"
            return
        fi
    done
}

# Arguments: more packages, named alike by apt and dnf. All that can be checked is, before the first is installed.
install_packages() {
    local manager missing=()
    manager=$(package_manager)
    [ -z "$manager" ] || mapfile -t missing < <(missing_packages "$manager" "$@")
    check_machine ${#missing[@]}
    if [ -z "$manager" ]; then
        say "Neither apt nor dnf is here. Install what README.md lists; \`vnpu doctor\` names what is missing."
    elif [ ${#missing[@]} != 0 ] || ! find_python > /dev/null; then
        "${manager}_refresh"
        mapfile -t missing < <(missing_packages "$manager" "$@")
    fi
    find_python > /dev/null || [[ ${missing[*]} = *python3.* ]] ||
        not_ready "vnpu needs Python 3.11 or later, and no package offers it. Install it, then run this script again."
    [ ${#missing[@]} = 0 ] || "${manager}_install" "${missing[@]}"
}
