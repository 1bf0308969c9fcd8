#!/bin/sh
# Install PostgreSQL and PgBouncer where that needs no password. The tests start servers of their
# own, so the system's services are not started. This never fails: the tests report what is missing.
set -u
. "$(dirname "$0")/apt.sh"

has_postgres() {
    for program in /usr/lib/postgresql/*/bin/initdb "$(command -v initdb)"; do
        [ -x "$program" ] && return 0
    done
    return 1
}

set --
has_postgres || set -- postgresql
command -v pgbouncer >/dev/null || [ -x /usr/sbin/pgbouncer ] || set -- "$@" pgbouncer
[ $# -eq 0 ] && exit 0

try_install "$@" && exit 0
cat >&2 <<END
Not installed: $*. The tests that need a server will be skipped (with CI set, they fail).
  Debian, Ubuntu: sudo apt-get install $*
  macOS:          brew install $*
END
