"""Throw-away PostgreSQL and PgBouncer servers on loopback, and their pytest fixtures."""

import itertools
import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PGVECTOR = Path(tempfile.gettempdir(), f"forkpoint-pgvector-{os.geteuid()}")
"""Where scripts/install-postgres.sh puts a server with pgvector, if the system's has none."""


def give_up(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def find_program(name):
    """Its path. A missing program fails the test in CI and skips it elsewhere."""
    folders = [os.environ.get("PATH", ""), "/usr/sbin"]
    if shutil.which("pg_config"):
        asked = subprocess.run(["pg_config", "--bindir"], capture_output=True, check=False)
        folders.append(os.fsdecode(asked.stdout).strip())
    folders += sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    return give_up(f"{name} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class _Server:
    """A folder and a port. Neither server runs as root, so root runs them as nobody."""

    def __init__(self):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="forkpoint-server-"))
        self._options = {"cwd": self.folder, "stdin": subprocess.DEVNULL}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.stop()
        finally:
            shutil.rmtree(self.folder)

    def url_of(self, database, login="postgres"):
        return f"postgresql://{login}@127.0.0.1:{self.port}/{database}"


class PostgresServer(_Server):
    """`postgres` logs in without a password; every other role needs its own.

    As a context manager it starts, and at the end stops and removes its files.
    """

    def __init__(self, initdb=None, flushes=True):
        self._flushes = flushes
        self._initdb = initdb or find_program("initdb")
        self._pg_ctl = Path(self._initdb).resolve().with_name("pg_ctl")
        super().__init__()
        self._data = self.folder / "data"
        self._names = (f"test_{n}" for n in itertools.count())
        self.url = self.url_of("postgres")

    def start(self):
        if not self._data.exists():
            self._run(
                self._initdb, "-A", "trust", "-U", "postgres", "-E", "UTF8", "--no-locale", "-N"
            )
            (self._data / "pg_hba.conf").write_text(
                "host all postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"
            )
        options = f"-h 127.0.0.1 -p {self.port} -c unix_socket_directories=''"
        if not self._flushes:  # Each test's database costs a checkpoint, and the machine stays up.
            options += " -c fsync=off -c full_page_writes=off"
        self._run(self._pg_ctl, "-w", "-l", self.folder / "log", "-o", options, "start")

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: the next start recovers from the log."""
        if (self._data / "postmaster.pid").exists():
            self._run(self._pg_ctl, "-w", "-m", mode, "stop")

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def new_database(self, options=""):
        name = next(self._names)
        sql(self.url, f"CREATE DATABASE {name} {options}")
        return self.url_of(name)

    def drop_database(self, url):
        sql(self.url, f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def _run(self, program, *arguments):
        command = [program, "-D", self._data, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False, **self._options)
        if done.returncode:
            log = self.folder / "log"
            raise RuntimeError(f"{done.stderr}{log.read_text()[-2000:] if log.exists() else ''}")


class PgBouncer(_Server):
    """Transaction pooling in front of `server`, with each transaction on the next connection."""

    def __init__(self, server):
        self._program = find_program("pgbouncer")
        super().__init__()
        self._process = None
        (self.folder / "users").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = trust\nauth_file = users\nlogfile = log\n"
            "pool_mode = transaction\ndefault_pool_size = 3\nserver_round_robin = 1\n"
        )

    def url_for(self, direct_url):
        return self.url_of(direct_url.rpartition("/")[2])

    def start(self):
        self._process = subprocess.Popen([self._program, "-q", "pgbouncer.ini"], **self._options)
        while self._process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        raise RuntimeError(f"pgbouncer exited with status {self._process.returncode}")

    def stop(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()


def sql(url, statement, values=None):
    """Run one statement on a connection of its own; return its rows, if it has any."""
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, values)
        return cursor.fetchall() if cursor.description else None


@pytest.fixture(scope="session")
def postgres_server():
    with PostgresServer(flushes=False) as server:
        yield server


@pytest.fixture
def postgres_url(postgres_server):
    """The URL of a new, empty database."""
    url = postgres_server.new_database()
    yield url
    postgres_server.drop_database(url)


@pytest.fixture(scope="session")
def pgvector_server(postgres_server):
    if sql(postgres_server.url, "SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        yield postgres_server
        return
    if (
        not (initdb := PGVECTOR / "bin" / "initdb").exists()
        or PGVECTOR.stat().st_uid != os.geteuid()
    ):
        give_up("pgvector is not installed. Run scripts/install-postgres.sh")
    with PostgresServer(initdb, flushes=False) as server:
        yield server


@pytest.fixture
def pgvector_url(pgvector_server):
    """The URL of a new, empty database in which the extension can be created."""
    url = pgvector_server.new_database()
    yield url
    pgvector_server.drop_database(url)


@pytest.fixture(scope="session")
def pgbouncer(postgres_server):
    with PgBouncer(postgres_server) as bouncer:
        yield bouncer
