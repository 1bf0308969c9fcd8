# Shared by the install scripts, which read it with the `.` command.

as_root() {
    if [ "$(id -u)" -eq 0 ]; then "$@"; else sudo -n "$@"; fi
}

install() (
    # Debian starts a service on installation unless this script refuses. An existing one is the
    # administrator's own policy, and is left alone.
    policy=/usr/sbin/policy-rc.d
    if [ ! -e "$policy" ]; then
        trap 'as_root rm -f "$policy"' EXIT
        trap 'exit 1' HUP INT TERM
        printf '#!/bin/sh\nexit 101\n' | as_root tee "$policy" >/dev/null || exit 1
        as_root chmod 755 "$policy" || exit 1
    fi
    # One unreachable source fails the update, though the packages may still be available.
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq -y --no-install-recommends "$@" </dev/null || exit 1
    # Nor should they start at the next boot. Machines without systemd have nothing to disable.
    as_root systemctl disable "$@" || true
)

# Succeeds only if the packages could be installed, and without a password.
try_install() {
    command -v apt-get >/dev/null && as_root true 2>/dev/null || return 1
    echo "Installing $* for the tests ..." >&2
    log=$(install "$@" 2>&1) && return 0
    printf '%s\n' "$log" >&2
    return 1
}
