"""Where the engines differ on purpose. Each rule names one situation and gives its reason.

A rule gives up as little as it can:
- `adjusted` removes one detail from what is compared, and the case goes on;
- `final` compares the parts that it names and ends the case, since the threads have parted;
- `avoided` leaves an action out on both engines, since nothing of it could be compared.
"""

AVOIDED, ADJUSTED, FINAL = [], [], {}
_LIMIT = "GraphRecursionError"
_OUTCOME = ("result", "work", "values", "next")


def avoided(rule):
    AVOIDED.append(rule)
    return rule


def adjusted(rule):
    ADJUSTED.append(rule)
    return rule


def final(*still_compared):
    def register(rule):
        FINAL[rule] = still_compared
        return rule

    return register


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
        if "next" in part and part["metadata"]["source"] in ("update", "fork"):
            sent = situation.sent_task_ids
            tasks = sorted(part["tasks"], key=lambda t: "" if t["id"] in sent else t["name"])
            found |= tasks != part["tasks"]
            part.update(tasks=tasks, next=[task["name"] for task in tasks])
    return found


@final()
def deferred_node_waits_for_sends(situation):
    """A deferred node runs when nothing else is left. LangGraph runs it beside pending Sends."""
    return situation.deferred_beside_sends


@final()
def answer_by_id_reaches_a_stateless_subgraph(situation):
    """In LangGraph such a question has a new id each time, so it can never be answered by id."""
    return situation.step.do in ("resume", "continue") and situation.stateless_asked_again


@final("result", "work")
def write_conflict_is_recorded(situation):
    """After a conflict LangGraph cannot read the thread. Here it stays readable."""
    view = situation.after
    seen = "raised InvalidUpdateError" in (view.result, view.state)
    return seen and situation.step.do != "update"


@final(*_OUTCOME)
def command_input_writes_a_checkpoint(situation):
    """A checkpoint never changes, so an input Command's update goes into a new one."""
    return situation.step.do == "command" and situation.target


@final("result", "work")
def unfinished_step_shows_an_input_goto(situation):
    """LangGraph's get_state misses the task that an input Command's goto added."""
    head = situation.after.state
    return situation.step.do == "command" and situation.step.node and situation.stayed(head)


@final()
def command_as_first_input_is_applied_once(situation):
    """LangGraph applies its update twice."""
    return situation.step.do == "command" and not situation.target


@final()
def extra_checkpoint_shifts_the_recursion_limit(situation):
    """Where forkpoint writes a checkpoint and LangGraph does not, the limit falls a step apart."""
    extra = situation.step.do == "command" or (
        situation.step.do == "resume" and situation.in_the_past
    )
    return extra and situation.raised("GraphRecursionError")


@final()
def answer_by_id_is_used_once(situation):
    """In a subgraph or an @task, LangGraph then gives a later question an answer it has used."""
    return situation.step.answered and situation.answers_one_of_several_nested


@final("result", "work")
def answered_question_is_not_listed(situation):
    """LangGraph still lists it if the task then stops at a breakpoint in a subgraph."""
    return situation.step.do == "resume" and situation.lists_an_answered_question


@final("result", "work")
def handled_task_counts_as_finished(situation):
    """In a step that then pauses or fails, LangGraph's get_state leaves the handler's work out."""
    return situation.handled_in_an_unfinished_step


@final()
def answers_outlive_an_update(situation):
    """An answer is not lost. After an update, LangGraph asks the node's first question again."""
    return situation.step.do in ("continue", "resume") and situation.updated_between_questions


@avoided
def update_as_one_task_keeps_its_siblings(situation):
    """In a step that has begun, LangGraph drops the other unfinished tasks."""
    tasks = situation.target["tasks"] if situation.updates_head else ()
    return (
        len(tasks) > 1 and situation.has_begun and situation.step.node in situation.target["next"]
    )


@final()
def breakpoint_comes_before_the_recursion_limit(situation):
    """A run that reaches both at one step pauses. LangGraph raises."""
    return situation.raised("GraphRecursionError") and situation.ends_at_a_breakpoint


@final()
def replay_asks_again_in_a_fork(situation):
    """An update or fork that took an answer has run. LangGraph goes on in place with the answer."""
    return situation.replays_an_answered_edit


@final()
def continuing_is_not_an_answer(situation):
    """Between a node's two questions, LangGraph takes None as the first answer once more."""
    return situation.step.do == "continue" and situation.waits_for_a_second_answer


@final()
def memory_subgraph_takes_its_input_on_resume(situation):
    """If its node starts again before calling it, LangGraph returns an earlier call's state."""
    return situation.restarts_a_caller_of_a_memory


@final()
def memory_subgraph_takes_its_input_after_a_stop(situation):
    """If the step that a run continues with makes a new call, LangGraph skips that call."""
    return situation.step.do in ("continue", "resume") and situation.skipped_a_call_of_a_memory


@final()
def retry_continues_its_subgraph(situation):
    """In a continued run, LangGraph's retry starts the subgraph over, as if called once more."""
    return situation.step.do in ("continue", "resume") and situation.retry_opened_a_namespace


@final("result", "values", "next")
def resume_at_a_subgraphs_head_is_no_replay(situation):
    """Given the subgraph's config, LangGraph forks it and runs its finished tasks again."""
    return situation.resume_forked_a_subgraph


@final()
def answers_at_a_subgraphs_head_arrive(situation):
    """That fork asks under new ids, so LangGraph loses answers by id and earlier answers."""
    return situation.resume_forked_a_subgraph and situation.depends_on_stored_questions


@final("result", "work", "values")
def update_keeps_siblings_across_updates(situation):
    """Tasks that began before an earlier update are kept too. LangGraph drops them."""
    due = situation.target["next"] if situation.updates_head else ()
    return len(due) > 1 and situation.step.node in due and situation.began_before_an_update


@final()
def default_author_of_an_edited_input(situation):
    """After a fork or update of an input checkpoint, LangGraph calls the default ambiguous."""
    unnamed = situation.step.do == "update" and situation.step.node is None
    return unnamed and situation.raised("InvalidUpdateError") and situation.edits_an_input


@avoided
def input_goto_runs_a_deferred_node(situation):
    """LangGraph never runs it."""
    return situation.step.do == "command" and situation.nodes.get(situation.step.node, {}).get(
        "defer"
    )


@avoided
def new_answer_to_a_failed_node(situation):
    """An answer is used once, so another one starts a branch. LangGraph swallows it."""
    return situation.step.do == "resume" and situation.answered_then_failed


@final()
def memory_rewinds_with_its_parent(situation):
    """LangGraph rewinds a subgraph's memory only within the very call that replays."""
    return situation.has_memory and situation.left_the_newest_line


@avoided
def clearing_a_past_checkpoint(situation):
    """At a past checkpoint nothing counts as done. LangGraph applies the old results."""
    step = situation.step
    return step.node == "__end__" and not situation.at_head and situation.has_finished_tasks


@avoided
def update_plans_a_waiting_node_anew(situation):
    """LangGraph keeps a due deferred node or join target in `next`, whatever the update does."""
    return situation.step.do == "update" and situation.displaces_a_waiting_node


@final()
def default_author_is_a_node_that_finished(situation):
    """LangGraph may act as a node that failed, was cleared away or never started."""
    step = situation.step
    return step.do == "update" and step.node is None and situation.follows_an_unfinished_node


@final()
def update_in_a_subgraph_keeps_questions_true(situation):
    """A listed question can be answered. LangGraph's parent goes on listing the dead ids."""
    return situation.updated_a_paused_subgraph


@final()
def parallel_parent_commands_race(situation):
    """On both engines only one of them takes effect, and which one is a race."""
    return situation.has_parallel_parent_commands


@final()
def conflict_in_a_paused_subgraph_is_raised(situation):
    """LangGraph asks the question first, though it can no longer read the subgraph's state."""
    return situation.after.nested == "raised InvalidUpdateError"


@final()
def no_memory_under_a_stateless_subgraph(situation):
    """checkpointer=False covers the subgraph's own subgraphs too, even those with True."""
    return any(situation.is_under_stateless(n) and ":" not in n for n in situation.after.histories)


@final()
def resume_in_the_past_runs_subgraphs_again(situation):
    """A fork starts its subgraphs anew. Without one, LangGraph finds them finished."""
    past = situation.step.do == "resume" and situation.in_the_past
    return past and len(situation.before.histories) > 1


@final("result", "work", "values")
def update_keeps_tasks_that_siblings_led_to(situation):
    """As one node of a parallel step, LangGraph's update drops what the others had begun."""
    ran = situation.previous["next"] if situation.updates_head and situation.previous else ()
    return len(ran) > 1 and situation.step.node in ran and situation.has_begun


@avoided
def resume_of_an_unknown_thread(situation):
    """It is an error. LangGraph starts the graph with no input."""
    return situation.step.do == "resume" and not situation.target


@final("result", "work")
def resume_at_an_old_end_forks(situation):
    """The fork becomes the head. With nothing to run, LangGraph leaves the head where it was."""
    return situation.step.do == "resume" and situation.in_the_past and not situation.target["next"]


@final()
def async_router_after_a_parent_command(situation):
    """LangGraph calls the router as a plain function and fails."""
    return situation.raised("TypeError") and situation.routes_async_after_a_parent_command


@final()
def retry_keeps_the_answer_of_a_call(situation):
    """LangGraph runs a retried node's @task again, which then asks again."""
    return situation.step.do == "resume" and situation.retried_callers and situation.a_call_asks


@avoided
def answer_at_an_answered_pause(situation):
    """A different answer at an old pause starts a branch. LangGraph reuses the stored one."""
    return situation.step.do == "resume" and situation.at_an_old_pause


@final(*_OUTCOME)
def resume_in_the_past_forks(situation):
    """Running from the past always writes a fork. With a Command, LangGraph leaves it out."""
    return situation.step.do == "resume" and situation.in_the_past


@avoided
def replay_in_a_subgraph_skips_earlier_nodes(situation):
    """Nothing before a checkpoint runs again. LangGraph restarts the subgraph."""
    return situation.replays_subgraph and not situation.at_subgraph_start


@final("result", "work", "values", "next")
def replay_in_a_subgraph_keeps_its_namespace(situation):
    """The fork is written beside the checkpoint. LangGraph opens a new namespace."""
    return situation.replays_subgraph


@avoided
def update_keeps_finished_work(situation):
    """At a paused or failed head LangGraph forgets the tasks that did finish."""
    return situation.updates_head and situation.has_finished_tasks


@avoided
def update_keeps_a_pending_goto(situation):
    """A goto cannot be followed a second time, so LangGraph's update loses its target."""
    return situation.step.do == "update" and situation.has_pending_goto


@avoided
def update_after_sends_acts_as_their_node(situation):
    """The node that ran last is the one that was sent to. LangGraph does not count Sends."""
    step = situation.step
    return step.do == "update" and step.node is None and situation.follows_sends
