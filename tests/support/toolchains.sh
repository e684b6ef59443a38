#!/bin/sh
# Unpacks Intel's and AMD's GPU compilers and Mesa's driver into a folder, on Debian 12.
# They are not installed, so no driver is registered.
set -eu
mkdir -p "$1/debs"
cd "$1"

unpack() {
    to=$1
    shift
    (cd debs && apt-get download -qq "$@")
    for package; do dpkg -x debs/"$package"_*.deb "$to"; done
}

unpack intel intel-opencl-icd libigc1 libigdfcl1 libigdgmm12 libopencl-clang14 libllvmspirvlib14 \
    libllvm14 libclang-cpp14
unpack clang clang-19 libllvm19 libclang-cpp19 libclang-common-19-dev
unpack mesa mesa-opencl-icd libllvmspirvlib15
rm -r debs
# Debian's are too old for RDNA 3.
micromamba create -qy -p "$PWD/rocm" -c conda-forge --no-deps rocm-device-libs=6.4.3
