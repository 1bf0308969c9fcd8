"""The tables of runs, and the functions that change a run and its Procrastinate job together.

Each change is one statement, so a frozen process never holds a lock. Locks are taken in one order:
the thread, the job, the run. `{home}` is the threads' schema, and `{queue}` is Procrastinate's.

A delivery is a job's id and its count of attempts. Procrastinate's own functions do not check who
calls them, so every function here that acts for a worker first checks that pair.
"""

RUN_TASK = "forkpoint.run"

FORMAT_TABLE = """CREATE TABLE IF NOT EXISTS {home}.forkpoint_runs_format (
    version INTEGER PRIMARY KEY
)"""

_GRAPHS = """CREATE TABLE {home}.forkpoint_graphs (
    name TEXT PRIMARY KEY,
    queue TEXT NOT NULL,
    seen_at TIMESTAMPTZ NOT NULL
)"""

# `job` is NULL once the run has ended. Its records in the thread come after the tick `base`.
_RUNS = """CREATE TABLE {home}.forkpoint_runs (
    id TEXT PRIMARY KEY,
    number BIGINT GENERATED ALWAYS AS IDENTITY,
    thread_id TEXT COLLATE "C" NOT NULL,
    graph TEXT NOT NULL,
    queue TEXT NOT NULL,
    key TEXT,
    status TEXT NOT NULL,
    job BIGINT UNIQUE,
    cancelling BOOLEAN NOT NULL DEFAULT false,
    crashes BIGINT NOT NULL DEFAULT 0,
    max_tries BIGINT,
    worker TEXT,
    base BIGINT,
    last_tick BIGINT,
    submitted_at TIMESTAMPTZ NOT NULL DEFAULT now(),
    due_at TIMESTAMPTZ NOT NULL,
    started_at TIMESTAMPTZ,
    ended_at TIMESTAMPTZ,
    error TEXT,
    traceback TEXT,
    submission BYTEA,
    result BYTEA,
    UNIQUE (thread_id, key)
)"""

_INDEXES = (
    "CREATE INDEX forkpoint_runs_newest ON {home}.forkpoint_runs (number)",
    "CREATE INDEX forkpoint_runs_listing ON {home}.forkpoint_runs (status, number)",
    """CREATE INDEX forkpoint_runs_in_line ON {home}.forkpoint_runs (thread_id, job)
    WHERE status IN ('queued', 'running')""",
)

# Plans made while the tables are tiny stay in use as they grow, so they must use the indexes.
# The queue comes first, since the application's own Procrastinate may live beside the threads.
_PLPGSQL = """LANGUAGE plpgsql SET search_path = {queue}, {home}, pg_temp
SET enable_seqscan = off SET jit = off"""
_JOBS = "{queue}.procrastinate_jobs"

# Jobs run in the order of their ids, which without this lock is not the order of their commits.
_LOCK_THREAD = "PERFORM pg_advisory_xact_lock(1718579819, hashtext({}))"

_HOLD_DELIVERY = f"""
    SELECT thread_id INTO _thread_id FROM forkpoint_runs WHERE job = _job;
    {_LOCK_THREAD.format("_thread_id")};
    PERFORM FROM {_JOBS} WHERE id = _job AND status = 'doing' AND attempts = _attempt FOR UPDATE
"""

# A delay is a job without a lock, so that it holds up nothing else on its thread. A job behind
# another is parked in the future, where a fetch skips it without searching for what blocks it.
_DEFER = f"""CREATE FUNCTION {{home}}.forkpoint_defer(
    _id text, _thread_id text, _queue text, _at timestamptz
) RETURNS bigint {_PLPGSQL} AS $$
DECLARE
    _lock text := CASE WHEN _at IS NULL THEN 'thread ' || _thread_id END;
BEGIN
    IF _at IS NULL AND EXISTS (
        SELECT FROM forkpoint_runs WHERE thread_id = _thread_id AND status IN ('queued', 'running')
    ) THEN
        _at := 'infinity';
    END IF;
    RETURN ({{queue}}.procrastinate_defer_jobs_v1(ARRAY[
        ROW(_queue, '{RUN_TASK}', 0, _lock, NULL, jsonb_build_object('run_id', _id), _at)
    ]::{{queue}}.procrastinate_job_to_defer_v1[]))[1];
END $$"""

# Procrastinate wakes workers only for a new job, not for one whose turn has come.
_WAKE = f"""CREATE FUNCTION {{home}}.forkpoint_wake(_thread_id text) RETURNS void {_PLPGSQL} AS $$
DECLARE
    _next record;
BEGIN
    SELECT job, queue INTO _next FROM forkpoint_runs
    WHERE thread_id = _thread_id AND status IN ('queued', 'running') ORDER BY job LIMIT 1;
    IF FOUND THEN
        UPDATE {_JOBS} SET scheduled_at = NULL WHERE id = _next.job AND scheduled_at = 'infinity';
        PERFORM pg_notify('procrastinate_queue_v1#' || _next.queue,
            json_build_object('type', 'job_inserted', 'job_id', _next.job)::text);
    END IF;
END $$"""

# The submission is deleted, since its config may hold secrets.
_CLOSE = f"""CREATE FUNCTION {{home}}.forkpoint_close(
    _job bigint, _status text, _result bytea, _error text, _traceback text, _last_tick bigint
) RETURNS void {_PLPGSQL} AS $$
DECLARE
    _thread_id text;
BEGIN
    PERFORM {{queue}}.procrastinate_finish_job_v1(_job, 'succeeded', true);
    UPDATE forkpoint_runs SET
        status = _status, result = _result, error = _error, traceback = _traceback,
        last_tick = _last_tick, job = NULL, submission = NULL, ended_at = now()
    WHERE job = _job RETURNING thread_id INTO _thread_id;
    PERFORM forkpoint_wake(_thread_id);
END $$"""

# Returns the run, which is an earlier one for a known key or a resend, and none for a bad graph.
_SUBMIT = f"""CREATE FUNCTION {{home}}.forkpoint_submit(
    _id text, _thread_id text, _graph text, _key text, _delay double precision, _submission bytea
) RETURNS SETOF {{home}}.forkpoint_runs {_PLPGSQL} AS $$
DECLARE
    _queue text := (SELECT queue FROM forkpoint_graphs WHERE name = _graph);
    _at timestamptz := CASE WHEN _delay > 0 THEN now() + make_interval(secs => _delay) END;
    _job bigint;
BEGIN
    {_LOCK_THREAD.format("_thread_id")};
    RETURN QUERY SELECT * FROM forkpoint_runs
    WHERE id = _id OR thread_id = _thread_id AND key = _key;
    IF FOUND OR _queue IS NULL THEN
        RETURN;
    END IF;
    _job := forkpoint_defer(_id, _thread_id, _queue, _at);
    RETURN QUERY
    INSERT INTO forkpoint_runs (id, thread_id, graph, queue, key, status, job, due_at, submission)
    VALUES (
        _id, _thread_id, _graph, _queue, _key,
        CASE WHEN _at IS NULL THEN 'queued' ELSE 'scheduled' END,
        _job, coalesce(_at, now()), _submission
    ) RETURNING *;
END $$"""

# A running run is only marked: its worker stops it, or the reaper does.
_CANCEL = f"""CREATE FUNCTION {{home}}.forkpoint_cancel(_id text) RETURNS void {_PLPGSQL} AS $$
DECLARE
    _thread_id text := (SELECT thread_id FROM forkpoint_runs WHERE id = _id);
    _job bigint;
BEGIN
    {_LOCK_THREAD.format("_thread_id")};
    SELECT job INTO _job FROM forkpoint_runs WHERE id = _id AND status IN ('scheduled', 'queued');
    IF FOUND THEN
        PERFORM forkpoint_close(_job, 'cancelled', NULL, NULL, NULL, NULL);
    ELSE
        UPDATE forkpoint_runs SET cancelling = true WHERE id = _id AND status = 'running';
    END IF;
END $$"""

# Returns the run's crashes, or NULL if there is nothing to run. Above `_most_crashes` the run is
# left queued. A delayed run whose time has come joins the end of its thread's line.
_CLAIM = f"""CREATE FUNCTION {{home}}.forkpoint_claim(
    _job bigint, _attempt bigint, _worker text, _max_tries bigint, _most_crashes bigint
) RETURNS bigint {_PLPGSQL} AS $$
DECLARE
    _thread_id text;
    _run record;
BEGIN
    {_HOLD_DELIVERY};
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    SELECT id, queue, status, crashes INTO _run FROM forkpoint_runs WHERE job = _job;
    IF _run.status = 'scheduled' THEN
        PERFORM {{queue}}.procrastinate_finish_job_v1(_job, 'succeeded', true);
        _job := forkpoint_defer(_run.id, _thread_id, _run.queue, NULL);
        UPDATE forkpoint_runs SET status = 'queued', job = _job WHERE id = _run.id;
        RETURN NULL;
    END IF;
    UPDATE forkpoint_runs SET
        status = 'running', worker = _worker, max_tries = _max_tries,
        started_at = coalesce(started_at, now())
    WHERE job = _job AND (_most_crashes IS NULL OR crashes <= _most_crashes);
    RETURN _run.crashes;
END $$"""

# Called under the thread's lease. Returns the run's base, or NULL if the delivery is stale.
_BEGIN = f"""CREATE FUNCTION {{home}}.forkpoint_begin(
    _job bigint, _attempt bigint, _clock bigint
) RETURNS bigint {_PLPGSQL} AS $$
DECLARE
    _thread_id text;
    _base bigint;
BEGIN
    {_HOLD_DELIVERY};
    IF FOUND THEN
        UPDATE forkpoint_runs SET base = least(base, _clock) WHERE job = _job
        RETURNING base INTO _base;
    END IF;
    RETURN _base;
END $$"""

_END = f"""CREATE FUNCTION {{home}}.forkpoint_end(
    _job bigint, _attempt bigint,
    _status text, _result bytea, _error text, _traceback text, _last_tick bigint
) RETURNS boolean {_PLPGSQL} AS $$
DECLARE
    _thread_id text;
BEGIN
    {_HOLD_DELIVERY};
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM forkpoint_close(_job, _status, _result, _error, _traceback, _last_tick);
    RETURN true;
END $$"""

# With a `_cause` it counts as a crash. Returns the run's new status, or NULL if the delivery is
# stale. A job that belongs to no run is a periodic one, and will come round again.
_HAND_ON = f"""CREATE FUNCTION {{home}}.forkpoint_hand_on(
    _job bigint, _attempt bigint, _cause text, _delay double precision
) RETURNS text {_PLPGSQL} AS $$
DECLARE
    _thread_id text;
    _run record;
BEGIN
    {_HOLD_DELIVERY};
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    UPDATE forkpoint_runs SET
        crashes = crashes + (status = 'running' AND _cause IS NOT NULL)::int,
        status = CASE status WHEN 'running' THEN 'queued' ELSE status END
    WHERE job = _job RETURNING status, cancelling, crashes, max_tries INTO _run;
    IF NOT FOUND THEN
        PERFORM forkpoint_close(_job, NULL, NULL, NULL, NULL, NULL);
        RETURN NULL;
    ELSIF _run.cancelling THEN
        PERFORM forkpoint_close(_job, 'cancelled', NULL, NULL, NULL, NULL);
        RETURN 'cancelled';
    ELSIF _run.crashes >= _run.max_tries THEN
        PERFORM forkpoint_close(_job, 'failed', NULL, format(
            'It was given up after %s tries. %s Fix the cause, then submit no input to continue.',
            _run.crashes, _cause), NULL, NULL);
        RETURN 'failed';
    END IF;
    PERFORM {{queue}}.procrastinate_retry_job_v2(
        _job, CASE WHEN _delay > 0 THEN now() + make_interval(secs => _delay) END,
        NULL, NULL, NULL);
    PERFORM forkpoint_wake(_thread_id);
    RETURN _run.status;
END $$"""

MIGRATIONS = (
    (
        _GRAPHS,
        _RUNS,
        *_INDEXES,
        _DEFER,
        _WAKE,
        _CLOSE,
        _SUBMIT,
        _CANCEL,
        _CLAIM,
        _BEGIN,
        _END,
        _HAND_ON,
    ),
)
"""The first follows the schema of Procrastinate 3.10. A later one must carry that project's
migrations too, when its version is raised. Never edit a released one."""

FORMAT_VERSION = len(MIGRATIONS)
