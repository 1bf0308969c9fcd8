"""Rules that compare the parts they name and end the case, since the threads have parted."""

FINAL = {}
_OUTCOME = ("result", "work", "values", "next")


def final(*still_compared):
    def register(rule):
        FINAL[rule] = still_compared
        return rule

    return register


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


@final()
def memory_rewinds_with_its_parent(situation):
    """LangGraph rewinds a subgraph's memory only within the very call that replays."""
    return situation.has_memory and situation.left_the_newest_line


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


@final(*_OUTCOME)
def resume_in_the_past_forks(situation):
    """Running from the past always writes a fork. With a Command, LangGraph leaves it out."""
    return situation.step.do == "resume" and situation.in_the_past


@final("result", "work", "values", "next")
def replay_in_a_subgraph_keeps_its_namespace(situation):
    """The fork is written beside the checkpoint. LangGraph opens a new namespace."""
    return situation.replays_subgraph


@final()
def untracked_value_of_a_task_input_is_not_stored(situation):
    """LangGraph stores it in an input checkpoint, and in the Sends that an update leads to."""
    goes_on = situation.step.do in ("continue", "resume", "command")
    return goes_on and "loose" in situation.case.get("keys", ()) and situation.may_load_untracked
