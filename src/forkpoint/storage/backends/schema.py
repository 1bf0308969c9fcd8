"""The tables, as one list of migrations for both databases.

A {word} is filled in by the dialect. `{schema}` is empty or ends with a dot.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from forkpoint.storage.records import LABELS_LANE, UNLABELED

# A function makes a commit one statement, so it is one round trip and no row stays locked while
# the server waits for a client. Its plans are cached by the server, which prepared statements
# cannot promise behind PgBouncer.

# A refused attempt rewrites the row unchanged, where a WHERE clause would return no row at all.
_TAKES = "t.lease IS NULL OR t.expires_at <= {now} OR t.lease IN (:lease, :replacing)"
ACQUIRE = f"""
INSERT INTO {{schema}}forkpoint_threads AS t
    (thread_id, lease, expires_at, number, status, updated_at)
VALUES (:thread_id, :lease, {{now}} + :seconds, 0, 'done', {{now}})
ON CONFLICT (thread_id) DO UPDATE SET
    lease = CASE WHEN {_TAKES} THEN :lease ELSE t.lease END,
    expires_at = CASE WHEN {_TAKES} THEN excluded.expires_at ELSE t.expires_at END,
    number = CASE WHEN t.lease = :lease OR NOT coalesce({_TAKES}, FALSE) THEN t.number ELSE 0 END,
    ousted = CASE WHEN t.lease <> :lease AND ({_TAKES})
        THEN CAST(t.number AS TEXT) || ' ' || t.lease ELSE t.ousted END
"""

# Plans made while the tables are tiny stay in use as they grow, so they must use the indexes.
_PLPGSQL = """LANGUAGE plpgsql SET search_path = {schema_name}, pg_temp
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan"""

# A call that ends a lease leaves a random number here for a quarter of an hour. If the answer
# is lost, that is how its resend knows, whoever has owned or deleted the thread since.
_RECEIPTS = """CREATE TABLE {schema}forkpoint_receipts (
    receipt BIGINT NOT NULL,
    written_at DOUBLE PRECISION NOT NULL
)"""

_HAS_RECEIPT = "_resent AND EXISTS (SELECT FROM forkpoint_receipts WHERE receipt = _receipt)"

_LEAVE_RECEIPT = """
    INSERT INTO forkpoint_receipts VALUES (_receipt, {now});
    IF _receipt % 32 = 0 THEN
        DELETE FROM forkpoint_receipts WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM forkpoint_receipts WHERE written_at < {now} - 900
            ORDER BY written_at LIMIT 1000 FOR UPDATE SKIP LOCKED));
    END IF;
"""

_ACQUIRE = f"""CREATE FUNCTION {{schema}}forkpoint_acquire(
    _thread_id text, _lease text, _seconds double precision, _replacing text
) RETURNS SETOF {{schema}}forkpoint_threads {_PLPGSQL} AS $$
BEGIN
    RETURN QUERY {re.sub(":(?=[a-z])", "_", ACQUIRE.replace("{schema}", ""))} RETURNING t.*;
END $$"""

# These two return about how many bytes they removed, or NULL if the lease is not the holder.
_COMMIT = f"""CREATE FUNCTION {{schema}}forkpoint_commit(
    _resent boolean, _receipt bigint, _thread_id text, _lease text, _number bigint, _root bytea,
    _status text, _node text, _error text,
    _lanes bigint[], _positions bigint[], _data bytea[], _erase bigint[]
) RETURNS bigint {_PLPGSQL} AS $$
DECLARE
    _key bigint;
    _removed bigint := 0;
BEGIN
    UPDATE forkpoint_threads SET
        root = _root,
        number = _number,
        lease = CASE WHEN _receipt IS NULL THEN lease END,
        status = coalesce(_status, status),
        node = CASE WHEN _status IS NULL THEN node ELSE _node END,
        error = CASE WHEN _status IS NULL THEN error ELSE _error END,
        updated_at = CASE WHEN _status IS NULL THEN updated_at ELSE {{now}} END
    WHERE thread_id = _thread_id AND lease = _lease AND number < _number
    RETURNING id INTO _key;
    IF NOT FOUND THEN
        RETURN CASE WHEN EXISTS (
            SELECT FROM forkpoint_threads WHERE thread_id = _thread_id AND (
                lease = _lease AND number >= _number
                OR _resent AND ousted = _number || ' ' || _lease)
        ) OR {_HAS_RECEIPT} THEN 0 END;
    END IF;
    FOR i IN 1 .. coalesce(cardinality(_erase), 0) BY 3 LOOP
        WITH gone AS (
            DELETE FROM forkpoint_records
            WHERE thread = _key AND lane = _erase[i] AND pos BETWEEN _erase[i + 1] AND _erase[i + 2]
            RETURNING octet_length(data) AS size
        ) SELECT _removed + coalesce(sum(size + 90), 0) INTO _removed FROM gone;
    END LOOP;
    INSERT INTO forkpoint_records (thread, lane, pos, data)
    SELECT _key, unnest(_lanes), unnest(_positions), unnest(_data);
    IF _receipt IS NOT NULL THEN {_LEAVE_RECEIPT} END IF;
    RETURN _removed;
END $$"""

_DELETE = f"""CREATE FUNCTION {{schema}}forkpoint_delete(
    _resent boolean, _receipt bigint, _thread_id text, _lease text
) RETURNS bigint {_PLPGSQL} AS $$
DECLARE
    _key bigint;
    _removed bigint := 0;
BEGIN
    DELETE FROM forkpoint_threads WHERE thread_id = _thread_id AND lease = _lease
    RETURNING id INTO _key;
    IF NOT FOUND THEN
        RETURN CASE WHEN {_HAS_RECEIPT} THEN 0 END;
    END IF;
    WITH gone AS (
        DELETE FROM forkpoint_records WHERE thread = _key RETURNING octet_length(data) AS size
    ) SELECT 400 + coalesce(sum(size + 90), 0) INTO _removed FROM gone;
    {_LEAVE_RECEIPT}
    RETURN _removed;
END $$"""

_READ = f"""CREATE FUNCTION {{schema}}forkpoint_read(
    _thread_id text, _lanes bigint[], _firsts bigint[], _lasts bigint[], _limits bigint[]
) RETURNS TABLE (_span bigint, _position bigint, _data bytea) STABLE {_PLPGSQL} AS $$
BEGIN
    RETURN QUERY
    SELECT s.n - 1, r.pos, r.data
    FROM unnest(_lanes, _firsts, _lasts, _limits) WITH ORDINALITY AS s (lane, low, high, most, n),
    LATERAL (
        SELECT pos, data FROM forkpoint_records
        WHERE thread = (SELECT id FROM forkpoint_threads WHERE thread_id = _thread_id)
            AND lane = s.lane AND pos BETWEEN s.low AND s.high
        ORDER BY pos DESC LIMIT nullif(s.most, -1)
    ) AS r;
END $$"""

VERSION_1 = (
    # Records arrive compressed.
    "ALTER TABLE {schema}forkpoint_records ALTER data SET STORAGE EXTERNAL",
    # Room on the page lets a step rewrite its thread's row without touching an index.
    "ALTER TABLE {schema}forkpoint_threads SET (fillfactor = 70)",
    _RECEIPTS,
    "CREATE INDEX forkpoint_receipts_age ON {schema}forkpoint_receipts (written_at)",
    # Without a primary key, a table in a publication refuses deletes.
    "ALTER TABLE {schema}forkpoint_receipts REPLICA IDENTITY FULL",
    _ACQUIRE,
    _COMMIT,
    _DELETE,
    _READ,
)


class Migration(NamedTuple):
    """What takes a database from one format version to the next. Never edit a released one."""

    statements: tuple[str, ...]
    postgres_only: tuple[str, ...] = ()


FORMAT_TABLE = "CREATE TABLE IF NOT EXISTS {schema}forkpoint_format (version INTEGER PRIMARY KEY)"
STORED_VERSION = "SELECT coalesce(max(version), 0) FROM {schema}forkpoint_format"
NOTE_VERSION = "INSERT INTO {schema}forkpoint_format (version) VALUES ({version})"

# `number` is the holder's last commit. `ousted` is "<number> <lease>" of the last holder that
# lost the lease without releasing it, which may still ask whether that commit arrived.
_THREADS = """CREATE TABLE {schema}forkpoint_threads (
    id {key},
    updated_at {real} NOT NULL,
    expires_at {real} NOT NULL,
    number BIGINT NOT NULL,
    thread_id TEXT {bytewise} NOT NULL UNIQUE,
    status TEXT NOT NULL,
    lease TEXT,
    ousted TEXT,
    node TEXT,
    error TEXT,
    root {bytes}
)"""

# It covers no column that an ordinary step changes, so such a step touches no thread index.
_LISTING = "CREATE INDEX forkpoint_listing ON {schema}forkpoint_threads (status, updated_at)"

# In SQLite this keeps its rowid: WITHOUT ROWID spills 1 kB rows into mostly empty overflow pages.
_RECORDS = """CREATE TABLE {schema}forkpoint_records (
    thread BIGINT NOT NULL,
    lane BIGINT NOT NULL,
    pos BIGINT NOT NULL,
    data {bytes} NOT NULL,
    CONSTRAINT forkpoint_address PRIMARY KEY (thread, lane, pos)
)"""

# Not `lane = 6`: SQLite would then plan every statement with `lane = ?` anew each time it runs.
IS_LABEL = f"lane + 0 = {LABELS_LANE}"
_LABELS = (
    f"CREATE INDEX forkpoint_labels ON {{schema}}forkpoint_records (pos, thread) WHERE {IS_LABEL}"
)

# SQL cannot decode the metadata of the threads that exist, so every search has to look at them.
_MARK_UNLABELED = f"""INSERT INTO {{schema}}forkpoint_records (thread, lane, pos, data)
SELECT id, {LABELS_LANE}, {UNLABELED}, substr(root, 1, 1) FROM {{schema}}forkpoint_threads
WHERE root IS NOT NULL"""

_KEYS = "CREATE TABLE {schema}forkpoint_keys (id TEXT PRIMARY KEY, proof {bytes} NOT NULL)"

# Every process reads the table of keys, so a role that could read threads must not lose them.
_KEYS_ON_POSTGRES = (
    "SET LOCAL search_path = {schema_name}",
    """DO $$ DECLARE reader text; BEGIN
    FOR reader IN
        SELECT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE CAST(CAST(grantee AS regrole) AS text) END
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = to_regclass('forkpoint_threads') AND privilege_type = 'SELECT'
    LOOP
        EXECUTE 'GRANT SELECT ON forkpoint_keys TO ' || reader;
    END LOOP;
END $$""",
)

# `id` is a hash of the namespace and the key. `stamp` is new with each write, and ties the item's
# vectors to that write. `value` comes last, so that SQLite reaches the others without reading it.
_ITEMS = (
    """CREATE TABLE {schema}forkpoint_items (
    id TEXT {bytewise} NOT NULL PRIMARY KEY,
    stamp BIGINT NOT NULL,
    created_at {real} NOT NULL,
    updated_at {real} NOT NULL,
    ttl {real},
    expires_at {real},
    namespace TEXT {bytewise} NOT NULL,
    key TEXT NOT NULL,
    value {bytes} NOT NULL
)""",
    "CREATE INDEX forkpoint_items_listing ON {schema}forkpoint_items (namespace, updated_at, id)",
    """CREATE INDEX forkpoint_items_expiry ON {schema}forkpoint_items (expires_at)
    WHERE expires_at IS NOT NULL""",
    """CREATE TABLE {schema}forkpoint_vectors (
    item TEXT {bytewise} NOT NULL,
    stamp BIGINT NOT NULL,
    number INTEGER NOT NULL,
    dims INTEGER NOT NULL,
    embedding {vector} NOT NULL,
    PRIMARY KEY (item, stamp, number)
)""",
    # It outlives the item, so that importing again does not bring a deleted one back.
    """CREATE TABLE {schema}forkpoint_imported_items (
    id TEXT {bytewise} NOT NULL PRIMARY KEY,
    updated_at {real} NOT NULL
)""",
)
_ITEMS_ON_POSTGRES = (
    "ALTER TABLE {schema}forkpoint_items ALTER value SET STORAGE EXTERNAL",
    "ALTER TABLE {schema}forkpoint_vectors ALTER embedding SET STORAGE EXTERNAL",
    """ALTER TABLE {schema}forkpoint_vectors
    ADD FOREIGN KEY (item) REFERENCES {schema}forkpoint_items ON DELETE CASCADE""",
)

# `id` is a digest of the namespace and the key, and `namespace` one of the namespace.
_CACHE = (
    """CREATE TABLE {schema}forkpoint_cache (
    id TEXT {bytewise} NOT NULL PRIMARY KEY,
    namespace TEXT {bytewise} NOT NULL,
    expires_at {real},
    value {bytes} NOT NULL
)""",
    """CREATE INDEX forkpoint_cache_expiry ON {schema}forkpoint_cache (expires_at)
    WHERE expires_at IS NOT NULL""",
)

MIGRATIONS = (
    Migration((_THREADS, _LISTING, _RECORDS), VERSION_1),
    # Records also gain fields that a format 1 reader would take for damage.
    Migration(
        (_MARK_UNLABELED, _LABELS, _KEYS, *_ITEMS, *_CACHE),
        (*_ITEMS_ON_POSTGRES, *_KEYS_ON_POSTGRES),
    ),
)

FORMAT_VERSION = len(MIGRATIONS)
