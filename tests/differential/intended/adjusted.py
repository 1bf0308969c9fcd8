"""Rules that remove one detail from what is compared, after which the case goes on."""

ADJUSTED = []
_LIMIT = "GraphRecursionError"


def adjusted(rule):
    ADJUSTED.append(rule)
    return rule


def _dicts(value):
    if isinstance(value, dict):
        yield value
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _dicts(item)


def _tasks(view):
    parts = [view["state"], view["nested"], *(h for _, h in sorted(view["histories"].items()))]
    return [part for part in _dicts(parts) if "path" in part]


def _payload(chunk):
    return chunk["data"]["payload"] if chunk["mode"] == "debug" else chunk["data"]


def _error_in(chunk):
    return chunk["mode"] in ("tasks", "debug") and _payload(chunk).get("error")


def _listed_tasks(view):
    """The tasks in the root graph's and the subgraphs' checkpoint chunks, by id."""
    listed = [task for part in _dicts(view["stream"]) if "next" in part for task in part["tasks"]]
    return sorted(listed, key=lambda task: task["id"])


@adjusted
def recursion_limit_is_recorded(situation, reference, ours):
    """Every failure is recorded. LangGraph stores nothing when it hits the limit."""
    pairs = zip(_tasks(reference), _tasks(ours), strict=False)
    found = [mine for theirs, mine in pairs if mine["error"] == _LIMIT and not theirs["error"]]
    for task in found:
        task["error"] = None
    # In a stream, a task has either an error or its interrupts.
    for theirs, mine in zip(_dicts(reference["stream"]), _dicts(ours["stream"]), strict=False):
        if mine.get("error") == _LIMIT and "error" not in theirs:
            del mine["error"]
            mine["interrupts"] = ()
    return bool(found)


@adjusted
def cancelled_sibling_has_no_error(situation, reference, ours):
    """A task that was cancelled because another failed did nothing wrong itself."""
    for theirs, mine in zip(_listed_tasks(reference), _listed_tasks(ours), strict=False):
        if theirs.get("error") == "CancelledError()":
            mine.pop("result", None)  # That of a later run, which the error hides in a chunk.
    reported = [c for c in reference["stream"] or () if _error_in(c) == "raised CancelledError"]
    for chunk in reported:
        reference["stream"].remove(chunk)
    cancelled = [
        task for task in _dicts([reference, ours]) if task.get("error") == "CancelledError()"
    ]
    for task in cancelled:
        task["error"] = None
        if "path" not in task:  # In a stream, a task has either an error or its interrupts.
            del task["error"]
            task["interrupts"] = ()
    return bool(cancelled or reported)


@adjusted
def cancelled_subgraph_streams_no_question(situation, reference, ours):
    """The thread does not list it, so it cannot be answered. LangGraph streams it all the same."""

    def is_question(chunk):
        data = _payload(chunk)
        asks = chunk["mode"] != "custom" and (data.get("__interrupt__") or data.get("interrupts"))
        return asks or chunk.get("interrupts")

    inside = [c for c in reference["stream"] or () if situation.was_cancelled(c["ns"])]
    surplus = [chunk for chunk in inside if is_question(chunk) and chunk not in ours["stream"]]
    for chunk in surplus:
        reference["stream"].remove(chunk)
    return bool(surplus)


@adjusted
def retry_reuses_finished_calls(situation, reference, ours):
    """A finished @task is never repeated. LangGraph repeats it when its node is retried."""
    if not (retried := situation.retried_callers):
        return False
    for view in (reference, ours):
        view["ran"] = [entry for entry in view["ran"] if entry.partition("_")[0] not in retried]
        view["stream"] = view["stream"] and [c for c in view["stream"] if not _is_of_call(c)]
    return True


def _is_of_call(chunk):
    data = _payload(chunk)
    name = data if chunk["mode"] == "custom" else data.get("name") or next(iter(data), "")
    return "_" in name.strip("_") and not name.startswith("__")


@adjusted
def question_of_a_call_is_listed_once(situation, reference, ours):
    """LangGraph lists an interrupt twice when an @task in a subgraph raises it."""
    found = False
    for part in _dicts(reference):
        for key in ("interrupts", "__interrupt__"):
            asked = part.get(key, ())
            once = [q for i, q in enumerate(asked) if q not in asked[:i] or "_" not in q["value"]]
            if len(once) < len(asked):
                part[key], found = type(asked)(once), True
    return found


@adjusted
def nothing_is_stored_under_a_stateless_subgraph(situation, reference, ours):
    """checkpointer=False covers the subgraph's own subgraphs too. LangGraph stores those."""
    inner = [name for name in reference["histories"] if situation.is_under_stateless(name)]
    for name in inner:
        del reference["histories"][name]
    for chunk in list(reference["stream"] or ()):
        kind = chunk["data"]["type"] if chunk["mode"] == "debug" else chunk["mode"]
        if kind.startswith("checkpoint") and situation.is_under_stateless("|".join(chunk["ns"])):
            reference["stream"].remove(chunk)
            inner.append(chunk["ns"])
    return bool(inner)


@adjusted
def state_of_the_call_under_way(situation, reference, ours):
    """Of two calls in one node, get_state shows the unfinished one. LangGraph shows the first."""
    found = False
    for theirs, mine in zip(_dicts(reference["nested"]), _dicts(ours["nested"]), strict=False):
        twice = "path" in theirs and situation.nodes.get(theirs["name"], {}).get("use") == "twice"
        if twice and theirs["state"] and not theirs["state"]["next"] and mine.get("state"):
            theirs["state"], mine["state"], found = None, None, True
    return found


@adjusted
def failed_node_streams_no_update(situation, reference, ours):
    """If a node takes an answer and then fails, LangGraph streams an empty update for it."""
    failing = [n for n, node in situation.nodes.items() if node.get("asks") and node.get("fails")]
    chunks = reference["stream"] or []
    empty = [c for c in chunks if any(c["data"] == {name: None} for name in failing)]
    surplus = [c for i, c in enumerate(empty) if empty[: i + 1].count(c) > ours["stream"].count(c)]
    for chunk in surplus:
        chunks.remove(chunk)
    return bool(surplus)


@adjusted
def pending_subgraph_shows_its_branch_memory(situation, reference, ours):
    """After a replay, LangGraph's get_state shows what the abandoned branch remembered."""
    if all(step.at is None for step, _, _ in situation.story):
        return False
    found = False
    for theirs, mine in zip(_dicts(reference["nested"]), _dicts(ours["nested"]), strict=False):
        child = situation.nodes.get(theirs["name"], {}).get("child", {}) if "path" in theirs else {}
        waiting = child.get("checkpointer") and not (theirs["interrupts"] or theirs["error"])
        if waiting and theirs["state"] != mine.get("state"):
            theirs["state"], mine["state"], found = None, None, True
    return found


@adjusted
def every_parallel_failure_is_streamed(situation, reference, ours):
    """LangGraph ends the stream at the first failure, and drops the results of later ones."""
    failed = situation.raised("ConnectionError") or situation.raised(_LIMIT)
    if not (failed and situation.is_parallel and ours["stream"]):
        return False
    later = list(filter(_error_in, ours["stream"]))
    shown = list(filter(_error_in, reference["stream"]))
    if not shown:
        return False
    for chunk in shown:
        if chunk in later:
            later.remove(chunk)
    for chunk in later:
        ours["stream"].remove(chunk)
    return bool(later)


@adjusted
def result_after_a_failure_is_streamed(situation, reference, ours):
    """LangGraph stores the result of a task that outlasts a failed sibling, but streams nothing."""

    def reports(chunk, task):
        data = _payload(chunk)
        if chunk["mode"] == "updates":
            return data == {task["name"]: task["result"] or None}
        ends = chunk["mode"] in ("tasks", "debug") and data.get("id") == task["id"]
        return ends and data.get("result") == task["result"]

    late = [
        chunk
        for task in situation.retried_beside_a_failure
        for chunk in ours["stream"] or ()
        if reports(chunk, task) and chunk not in reference["stream"]
    ]
    if late:
        ours["stream"] = [chunk for chunk in ours["stream"] if chunk not in late]
    return bool(late)


@adjusted
def skipped_task_has_no_result(situation, reference, ours):
    """If an update of None skips a node whose router chooses something, LangGraph shows {}."""
    skipped = {s.node for s, _, _ in situation.story if s.do == "update" and s.action.get("empty")}
    pairs = zip(_tasks(reference), _tasks(ours), strict=False)
    found = [
        t
        for t, mine in pairs
        if t["name"] in skipped and (t["result"], mine["result"]) == ({}, None)
    ]
    for task in found:
        task["result"] = None
    return bool(found)


@adjusted
def private_keys_in_a_config(situation, reference, ours):
    """LangGraph leaves its saver in the config of a subgraph that has not started."""
    configs = [part for part in _dicts(reference["nested"]) if "__pregel_checkpointer" in part]
    for config in configs:
        del config["__pregel_checkpointer"]
    return bool(configs)


@adjusted
def task_order_after_an_update(situation, reference, ours):
    """Streams list tasks by name. At an update or a fork, LangGraph lists them as added."""
    found = False
    for part in _dicts(reference["stream"]):
        if "next" in part and part["metadata"]["source"] != "loop":
            sent = situation.sent_task_ids
            tasks = sorted(part["tasks"], key=lambda t: "" if t["id"] in sent else t["name"])
            found |= tasks != part["tasks"]
            part.update(tasks=tasks, next=[task["name"] for task in tasks])
    return found


@adjusted
def delta_channels_need_no_counters(situation, reference, ours):
    """Every key is stored as its changes. LangGraph counts steps until its next snapshot."""
    counting = [part for part in _dicts(reference) if "counters_since_delta_snapshot" in part]
    for metadata in counting:
        del metadata["counters_since_delta_snapshot"]
    return bool(counting)


@adjusted
def untracked_value_of_an_update_is_not_stored(situation, reference, ours):
    """LangGraph stores it as the result of the task that the update stands for."""
    results = [task["result"] or {} for task in _tasks(reference)]
    found = [result for result in results if str(result.get("loose")).startswith("update")]
    for result in found:
        del result["loose"]
    return bool(found)
