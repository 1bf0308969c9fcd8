"""Rules that leave an action out on both engines, since nothing of it could be compared."""

AVOIDED = []


def avoided(rule):
    AVOIDED.append(rule)
    return rule


@avoided
def update_as_one_task_keeps_its_siblings(situation):
    """In a step that has begun, LangGraph drops the other unfinished tasks."""
    tasks = situation.target["tasks"] if situation.updates_head else ()
    return (
        len(tasks) > 1 and situation.has_begun and situation.step.node in situation.target["next"]
    )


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


@avoided
def clearing_a_past_checkpoint(situation):
    """At a past checkpoint nothing counts as done. LangGraph applies the old results."""
    step = situation.step
    return step.node == "__end__" and not situation.at_head and situation.has_finished_tasks


@avoided
def update_plans_a_waiting_node_anew(situation):
    """LangGraph keeps a due deferred node or join target in `next`, whatever the update does."""
    return situation.step.do == "update" and situation.displaces_a_waiting_node


@avoided
def resume_of_an_unknown_thread(situation):
    """It is an error. LangGraph starts the graph with no input."""
    return situation.step.do == "resume" and not situation.target


@avoided
def answer_at_an_answered_pause(situation):
    """A different answer at an old pause starts a branch. LangGraph reuses the stored one."""
    return situation.step.do == "resume" and situation.at_an_old_pause


@avoided
def replay_in_a_subgraph_skips_earlier_nodes(situation):
    """Nothing before a checkpoint runs again. LangGraph restarts the subgraph."""
    return situation.replays_subgraph and not situation.at_subgraph_start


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


@avoided
def later_superstep_plans_a_waiting_node_anew(situation):
    """As `update_plans_a_waiting_node_anew`, at a checkpoint in the midst of a bulk update."""
    return situation.step.bulk and situation.step.bulk[1:] and situation.can_have_a_waiting_node
