#!/usr/bin/env bash
# Checks that the NEON kernels give the bytes that this x86 machine does, under QEMU's user-mode emulation.
# It needs Debian with qemu-user-static, and unpacks Debian's arm64 Python and the aarch64 wheels into .arm.
set -euo pipefail
python=$1 folder=$PWD/.arm
qemu=$(command -v qemu-aarch64-static) || { echo "Install QEMU first: apt-get install qemu-user-static" >&2; exit 1; }

if [ ! -e "$folder/ready" ]; then
    mkdir -p "$folder"/{lists,archives}/partial
    : > "$folder/status"
    # With its own lists and an empty status, apt changes nothing on this machine.
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
        -o APT::Sandbox::User="$(id -un)" -o Dir::State::Lists="$folder/lists" -o Dir::State::Status="$folder/status"
        -o Dir::Cache="$folder")
    "${apt[@]}" update
    "${apt[@]}" install -y --download-only --no-install-recommends python3 libstdc++6
    for package in "$folder"/archives/*.deb; do dpkg-deb -x "$package" "$folder/root"; done
    # Debian expects /lib to be /usr/lib.
    [ -e "$folder/root/lib" ] || ln -s usr/lib "$folder/root/lib"
    version=$(readlink "$folder/root/usr/bin/python3")
    "$python" -c 'import tomllib; print(*tomllib.load(open("packages/client/pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > "$folder/requirements.txt"
    "$python" -m pip install -q --disable-pip-version-check --target "$folder/site" --only-binary :all: \
        --python-version "${version#python}" --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 \
        -r "$folder/requirements.txt"
    touch "$folder/ready"
fi

"$python" tests/arm/same_bytes.py write "$folder/cases"
PYTHONPATH=src:$folder/site PYTHONHOME=$folder/root/usr RINGLOOM_CACHE=$folder/kernels \
    "$qemu" -L "$folder/root" "$folder/root/usr/bin/python3" tests/arm/same_bytes.py check "$folder/cases"
