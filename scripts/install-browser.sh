#!/bin/sh
# Installs the Chromium that the tests of the HTML report drive.
# Without one those tests are skipped, so this warns and goes on; where CI is set, it fails.
set -u

have_browser() {
    [ -x "${PARITY_BROWSER:-}" ] && return 0
    for name in chromium chromium-browser google-chrome; do
        command -v "$name" >/dev/null 2>&1 && return 0
    done
    return 1
}

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo -n "$@"; fi
}

apt_get() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120 "$@"
}

have_browser && exit 0

if command -v apt-get >/dev/null 2>&1; then
    echo "Installing Chromium with apt, for the tests of the HTML report."
    apt_get update
    apt_get install -y --no-install-recommends chromium fonts-dejavu-core >/dev/null
    have_browser && exit 0
fi

cat >&2 <<'WARNING'
******************************************************************************
NO BROWSER: Chromium could not be installed, so the HTML report is NOT TESTED.
Install chromium or google-chrome, or set PARITY_BROWSER to its executable.
******************************************************************************
WARNING
[ -z "${CI:-}" ]
