"""Replay, fork, update and resume from checkpoints inside subgraphs."""

import pytest

from support.calling_styles import Shared, ask, asked, failing, mark

INNERMOST = ["one", "size", "two", "pay", "three"]


class Nest:
    """Graphs `depth` deep. Each level runs pre, the next level, and post."""

    def __init__(self, rig, depth, remembers, called, saver=None):
        self.rig, self.depth = rig, depth
        edges = ">".join(["START", *INNERMOST])
        builder = rig.build(edges, Shared, size=ask("size"), pay=ask("pay"))
        for level in reversed(range(depth)):
            child = builder.compile(checkpointer=remembers)
            child = calling(rig, child) if called else child
            builder = rig.build(f"START>pre{level}>call>post{level}", Shared, call=child)
        self.thread = rig.thread(builder, saver)
        self.thread.start()
        self.levels = namespaces(self.thread)
        self.inner = self.levels[-1]
        self.posts = [f"post{level}" for level in reversed(range(depth))]

    def before(self, name):
        return self.thread.before(name, self.inner)

    def finish(self, result, size, pay):
        for question, answer in (("size", size), ("pay", pay)):
            if asked(result) == [question]:
                result = self.thread.answer(answer)
        return result

    def trail(self, size, pay, note_before=None):
        words = ["one", f"size={size}", "two", f"pay={pay}", "three"]
        if note_before:
            words.insert(INNERMOST.index(note_before), "note")
        return [*(f"pre{level}" for level in range(self.depth)), *words, *self.posts]

    def take_ran(self):
        """Without the nodes that start again because they call a subgraph or were answered."""
        ran = [name for name in self.rig.take_ran() if name != "call"]
        return [n for i, n in enumerate(ran) if n not in ("size", "pay") or n not in ran[:i]]

    def histories(self):
        return [self.thread.history(where) for where in [None, *self.levels]]

    def assert_kept(self, histories):
        for old, new in zip(histories, self.histories(), strict=True):
            assert [recorded(s) for s in new[-len(old) :]] == [recorded(s) for s in old]


def recorded(snapshot):
    return snapshot._replace(tasks=[(task.id, task.result) for task in snapshot.tasks])


def calling(rig, graph):
    def call(state):
        return (yield rig.inside(graph, "invoke", state))

    return call


def namespaces(thread):
    """The config of each level of subgraphs that is under way."""
    found, snapshot = [], thread.state(subgraphs=True)
    while snapshot := snapshot.tasks[0].state:
        found.append(thread.where(checkpoint_ns=snapshot.config["configurable"]["checkpoint_ns"]))
    return found


SHAPES = [
    pytest.param((depth, remembers, called), id=f"depth {depth}, {remembers}, {how}")
    for depth in (1, 2, 3)
    for remembers in (None, True)
    for called, how in ((False, "node"), (True, "called"))
]


@pytest.fixture(params=SHAPES)
def nest(request, rig):
    """Paused at the first question."""
    return Nest(rig, *request.param)


@pytest.fixture(params=["paused", "done"])
def later(request, nest):
    """Paused at the second question, or finished, with the checkpoints that it has passed."""
    nest.thread.answer("large")
    if request.param == "done":
        nest.thread.answer("card")
    reached = INNERMOST if request.param == "done" else INNERMOST[:4]
    nest.stops = {name: nest.before(name) for name in reached}
    nest.take_ran()
    return nest


def test_answers_carry_on_through_every_level(rig, saver):
    nest = Nest(rig, 2, None, False, saver)
    assert nest.finish(nest.thread.answer("large"), None, "card") == {
        "trail": nest.trail("large", "card")
    }
    assert nest.take_ran() == ["pre0", "pre1", *INNERMOST, *nest.posts]
    result = nest.finish(nest.thread.resume(nest.before("two")), None, "cash")
    assert result["trail"] == nest.trail("large", "cash")
    assert nest.take_ran() == ["two", "pay", "three", *nest.posts]


@pytest.mark.slow
def test_a_replay_runs_only_what_follows_the_checkpoint(later):
    old = later.histories()
    for name, config in later.stops.items():
        rest = INNERMOST[INNERMOST.index(name) :]
        result = later.finish(later.thread.resume(config), "small", "cash")
        assert later.take_ran() == [*rest, *later.posts]
        size, pay = "small" if "size" in rest else "large", "cash" if "pay" in rest else "card"
        assert result == {"trail": later.trail(size, pay)}
    later.assert_kept(old)


@pytest.mark.slow
def test_a_fork_runs_only_what_follows_the_checkpoint(later):
    for name, config in list(later.stops.items())[1:]:
        rest = INNERMOST[INNERMOST.index(name) :]
        before = later.thread.state(config).values
        fork = later.thread.update({"trail": ["note"]}, at=config)
        result = later.finish(later.thread.resume(fork), "small", "cash")
        assert later.take_ran() == [*rest, *later.posts]
        size, pay = "small" if "size" in rest else "large", "cash" if "pay" in rest else "card"
        assert result == {"trail": later.trail(size, pay, note_before=name)}
        assert later.thread.state(config).values == before


@pytest.mark.slow
def test_a_different_answer_at_an_old_pause_in_a_subgraph_starts_a_branch(later):
    old = later.histories()
    result = later.thread.answer("small", later.stops["size"])
    assert asked(result) == ["pay"]
    assert later.thread.answer("cash") == {"trail": later.trail("small", "cash")}
    assert later.take_ran() == [*INNERMOST[1:], *later.posts]
    later.assert_kept(old)


@pytest.mark.slow
def test_an_answer_given_at_a_fork_in_a_subgraph_continues_that_fork(later):
    fork = later.thread.update({"trail": ["note"]}, at=later.stops["size"])
    result = later.finish(later.thread.answer("small", fork), None, "cash")
    assert result == {"trail": later.trail("small", "cash", note_before="size")}


@pytest.mark.parametrize("at_update", [False, True], ids=["thread's config", "update's config"])
def test_an_update_in_a_paused_subgraph_writes_only_there(nest, at_update):
    thread, root = nest.thread, [s.config for s in nest.thread.history()]
    config = thread.update({"trail": ["note"]}, at=nest.inner)
    assert [s.config for s in thread.history()] == root
    nest.take_ran()
    result = nest.finish(thread.answer("large", config if at_update else None), None, "card")
    assert result == {"trail": nest.trail("large", "card", note_before="size")}
    assert nest.take_ran() == [*INNERMOST[1:], *nest.posts]


def test_an_update_can_stand_in_for_the_node_that_asks(nest):
    nest.thread.update({"trail": ["size=by hand"]}, "size", at=nest.inner)
    assert asked(nest.thread.resume()) == ["pay"]
    assert nest.thread.answer("card") == {"trail": nest.trail("by hand", "card")}


@pytest.mark.slow
def test_a_replay_at_any_level_above_starts_the_subgraph_again(nest):
    thread = nest.thread
    nest.finish(thread.answer("large"), None, "card")
    stops = [thread.before("call", where) for where in [None, *nest.levels[:-1]]]
    for level, config in enumerate(stops):
        nest.take_ran()
        result = nest.finish(thread.resume(config), "small", "cash")
        pres = [f"pre{deeper}" for deeper in range(level + 1, nest.depth)]
        assert nest.take_ran() == [*pres, *INNERMOST, *nest.posts]
        assert result == {"trail": nest.trail("small", "cash")}


@pytest.mark.slow
def test_a_replay_can_itself_be_replayed(nest):
    thread = nest.thread
    nest.finish(thread.answer("large"), None, "card")
    thread.resume(nest.before("size"))
    thread.answer("small")
    inner = namespaces(thread)[-1]
    config = next(s.config for s in thread.history(inner) if s.next == ("two",))
    thread.answer("cash")
    nest.take_ran()
    result = nest.finish(thread.resume(config), None, "cheque")
    assert result == {"trail": nest.trail("small", "cheque")}
    assert nest.take_ran() == ["two", "pay", "three", *nest.posts]


@pytest.fixture(params=[None, True])
def child(request, rig):
    def compiled(name, **nodes):
        nodes = nodes or {f"{name}2": ask(name)}
        builder = rig.build(f"START>{name}1>{name}2>{name}3", Shared, **nodes)
        return builder.compile(checkpointer=request.param)

    return compiled


def waiting_in(thread, index=0):
    inner = thread.state(subgraphs=True).tasks[index].state
    return thread.where(checkpoint_ns=inner.config["configurable"]["checkpoint_ns"])


def test_of_several_subgraphs_in_one_node_only_the_later_ones_run_again(rig, child):
    first, second = child("a"), child("b")

    def both(state):
        state = yield rig.inside(first, "invoke", state)
        return (yield rig.inside(second, "invoke", state))

    thread = rig.thread(rig.build("START>both", Shared, both=both))
    thread.start()
    in_first = waiting_in(thread)
    thread.answer(1)
    in_second = waiting_in(thread)
    thread.answer(2)
    a3, b1 = thread.before("a3", in_first), thread.before("b1", in_second)

    rig.ran.clear()
    assert asked(thread.resume(b1)) == ["b"]
    assert rig.take_ran() == ["both", "b1", "b2"]
    assert thread.answer(3)["trail"] == ["a1", "a=1", "a3", "b1", "b=3", "b3"]
    rig.ran.clear()
    assert asked(thread.resume(a3)) == ["b"]
    assert rig.take_ran() == ["both", "a3", "b1", "b2"]
    assert thread.answer(4)["trail"] == ["a1", "a=1", "a3", "b1", "b=4", "b3"]


def test_a_nodes_own_answers_before_a_subgraph_stand_and_those_after_are_asked_again(rig, child):
    inner = child("a")

    def around(state):
        state = yield rig.inside(inner, "invoke", ask("first")(state))
        return {"trail": state["trail"] + ask("last")(state)["trail"]}

    thread = rig.thread(rig.build("START>around", Shared, around=around))
    thread.start()
    thread.answer(1)
    where = waiting_in(thread)
    thread.answer(2)
    thread.answer(3)
    assert asked(thread.resume(thread.before("a3", where))) == ["last"]
    assert thread.answer(4)["trail"] == ["first=1", "a1", "a=2", "a3", "last=4"]


def test_a_replay_in_one_of_two_parallel_subgraphs_keeps_its_earlier_nodes(rig, child):
    thread = rig.thread(rig.build("START>a START>b a+b>end", Shared, a=child("a"), b=child("b")))
    thread.start()
    where, ids = waiting_in(thread), thread.ids
    thread.answer({ids["a"]: 1, ids["b"]: 2})
    rig.ran.clear()
    assert asked(thread.resume(thread.before("a3", where))) == ["b"]
    assert sorted(rig.ran) == ["a3", "b1", "b2"]
    assert thread.answer(3)["trail"] == ["a1", "a=1", "a3", "b1", "b=3", "b3", "end"]


def test_a_subgraphs_config_addresses_an_answer_to_its_own_question(rig, child):
    thread = rig.thread(rig.build("START>a START>b", Shared, a=child("a"), b=child("b")))
    thread.start()
    assert asked(thread.answer(2, thread.state(waiting_in(thread, 1)).config)) == ["a"]
    assert thread.answer(1)["trail"] == ["a1", "a=1", "a3", "b1", "b=2", "b3"]


def test_a_repeated_answer_in_one_subgraph_does_not_reach_the_other(rig, child):
    thread = rig.thread(rig.build("START>a START>b", Shared, a=child("a"), b=child("b")))
    thread.start()
    in_b = thread.state(waiting_in(thread, 1)).config
    thread.answer(2, in_b)
    assert asked(thread.answer(2, in_b)) == ["a"]


def test_a_failure_in_a_subgraph_resumes_at_the_failed_node(rig, child):
    thread = rig.thread(rig.build("START>a>end", Shared, a=child("a", a2=failing(mark("a2")))))
    with pytest.raises(ConnectionError):
        thread.start()
    assert "service is down" in thread.state(waiting_in(thread)).tasks[0].error
    assert thread.resume()["trail"] == ["a1", "a2", "a3", "end"]
    assert rig.ran == ["a1", "a2", "a2", "a3", "end"]
