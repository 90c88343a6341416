#!/bin/sh
# Makes cmocka available to the build in the folder $1. If it is not installed, Debian's or Ubuntu's
# packages are unpacked there, which needs no privileges. Failing that, the C tests are skipped.
build=$1
grep -q '^CMOCKA_.*NOTFOUND$' "$build/CMakeCache.txt" || exit 0

if ! echo '#include <cmocka.h>' | cc -E - >/dev/null 2>&1; then
    mkdir -p "$build/cmocka"
    (cd "$build/cmocka" && apt-get download libcmocka-dev libcmocka0 &&
        for package in *.deb; do dpkg -x "$package" .; done) >/dev/null 2>&1 || {
        echo "warning: the C unit tests will be skipped; install cmocka (libcmocka-dev)" >&2
        exit 0
    }
fi
cmake "$build" >/dev/null
