#!/bin/sh
# Install PostgreSQL, pgvector and PgBouncer where that needs no password. The tests start servers of
# their own, so no service is started. This never fails: the tests report what is missing.
set -u
. "$(dirname "$0")/apt.sh"

has_postgres() {
    for program in /usr/lib/postgresql/*/bin/initdb "$(command -v initdb)"; do
        [ -x "$program" ] && return 0
    done
    return 1
}

# Outside the home folder, which the user `nobody`, who runs root's servers, may not be able to enter.
pgvector="${TMPDIR:-/tmp}/forkpoint-pgvector-$(id -u)"

has_pgvector() {
    for file in /usr/share/postgresql/*/extension/vector.control "$pgvector/bin/initdb" \
        "$(pg_config --sharedir 2>/dev/null)/extension/vector.control"; do
        [ -e "$file" ] && return 0
    done
    return 1
}

# Debian has a package from release 13 on. Elsewhere, conda-forge has it with a server of its own.
install_pgvector() {
    package="postgresql-$(ls /usr/lib/postgresql 2>/dev/null | sort -n | tail -n 1)-pgvector"
    apt-cache show "$package" >/dev/null 2>&1 && try_install "$package" && return 0
    command -v micromamba >/dev/null || return 1
    echo "Installing pgvector into $pgvector for the tests ..." >&2
    micromamba create --quiet --yes --prefix "$pgvector" --override-channels \
        --channel conda-forge postgresql pgvector >/dev/null
}

set --
has_postgres || set -- postgresql
command -v pgbouncer >/dev/null || [ -x /usr/sbin/pgbouncer ] || set -- "$@" pgbouncer

[ $# -eq 0 ] || try_install "$@" || cat >&2 <<END
Not installed: $*. The tests that need a server will be skipped (with CI set, they fail).
  Debian, Ubuntu: sudo apt-get install $*
  macOS:          brew install $*
END

has_pgvector || install_pgvector || cat >&2 <<END
Not installed: pgvector. The tests that need it will be skipped (with CI set, they fail).
  Install it for your server, or install micromamba and run this again.
END
