import html
import json
import re
import sys
from itertools import pairwise
from xml.etree import ElementTree

import pytest
from langchain_core.runnables.graph import CurveStyle, NodeStyles

from forkpoint.errors import MissingExtraError
from forkpoint.graph.drawing import Edge, Graph, Node

PNG = b"\x89PNG\r\n\x1a\n"
AWKWARD = [
    'say "hi"',
    "a[0] (b) {c} |d|",
    "x]]>y",
    "<b>bold</b> & <br/>",
    "&amp; &#65; #quot;",
    "back\\slash \\N \\G \\n end\\",
    "检索",
    "поиск",
    "end",
    "graph",
    "node",
    "a --> b; %% c",
    "`code` *star* __under__",
    "direction LR",
    "1. first",
    "a b",
    "a-b",
    "a_b",
]


def chain(*names, label=None):
    nodes = {name: Node(name, name) for name in names}
    return Graph(nodes, [Edge(source, target, label) for source, target in pairwise(names)])


def agent():
    metadata = {"review": {"__interrupt": "before,after"}, "report": {"defer": True, "team": "qa"}}
    ids = ["__start__", "__end__", "plan", "research:search", "research:web:read", *metadata]
    return Graph(
        {id: Node(id, id.split(":")[-1], metadata=metadata.get(id)) for id in ids},
        [
            Edge("__start__", "plan"),
            Edge("plan", "research:search", "needs facts", conditional=True),
            Edge("plan", "review", conditional=True),
            Edge("research:search", "research:web:read"),
            Edge("research:web:read", "review"),
            Edge("review", "plan", "redo", conditional=True),
            Edge("review", "report", "approved", conditional=True),
            Edge("report", "__end__"),
        ],
    )


def svg_texts(graph):
    elements = ElementTree.fromstring(graph.draw_svg()).iterfind(".//{*}text")
    return [element.text.replace("\xa0", " ").strip() for element in elements]


def test_mermaid_shows_edges_routes_subgraphs_and_notes():
    assert agent().draw_mermaid(with_styles=False).splitlines() == [
        "graph TD;",
        '    __start__(["START"])',
        '    __end__(["END"])',
        '    plan("plan")',
        '    review("review<br/><small>pauses before and after</small>")',
        '    report("report<br/><small>deferred<br/>team #61; qa</small>")',
        '    subgraph research ["research"]',
        '        research_search("search")',
        '        subgraph web ["web"]',
        '            research_web_read("read")',
        "        end",
        "    end",
        "    __start__ --> plan;",
        '    plan -.->|"needs facts"| research_search;',
        "    plan -.-> review;",
        "    research_search --> research_web_read;",
        "    research_web_read --> review;",
        '    review -.->|"redo"| plan;',
        '    review -.->|"approved"| report;',
        "    report --> __end__;",
    ]


def test_mermaid_options():
    settings = {"title": "A: b", "config": {"theme": "dark"}}
    text = agent().draw_mermaid(
        curve_style=CurveStyle.BASIS,
        node_colors=NodeStyles(first="fill:#ffdfba"),
        wrap_label_n_words=1,
        frontmatter_config=settings,
    )
    assert text.startswith(
        '---\n"title": "A: b"\n"config": {"theme": "dark", "flowchart": {"curve": "basis"}}\n---\n'
    )
    assert "classDef first fill:#ffdfba\n" in text
    assert "needs<br/>facts" in text
    assert settings["config"] == {"theme": "dark"}


def test_awkward_names_stay_distinct_text_in_mermaid():
    text = chain(*AWKWARD).draw_mermaid()
    labels = dict(re.findall(r'^ +(\w+)\("((?:[\w .,-]|#\d+;)+)"\)$', text, re.MULTILINE))
    assert [html.unescape(label.replace("#", "&#")) for label in labels.values()] == AWKWARD
    assert labels["a_b"] == "a_b"
    assert not {"end", "graph"} & labels.keys()
    assert "direction LR" not in text
    assert re.findall(r"(\w+) --> (\w+);", text) == list(pairwise(labels))


@pytest.mark.parametrize("text", AWKWARD)
def test_awkward_text_stays_text_in_svg(text):
    graph = chain(text, f"{text}:inner", label=text)
    graph.nodes[f"{text}:inner"] = Node(f"{text}:inner", "inner")
    assert sorted(svg_texts(graph)) == sorted([text, text, text, "inner"])


def test_newlines_break_lines_and_control_characters_are_spelled_out():
    graph = chain("one\ntwo", "nul\0 \x1b \ud800", "")
    assert svg_texts(graph)[:3] == ["one", "two", r"nul\x00 \x1b \ud800"]
    assert '("one<br/>two")' in graph.draw_mermaid()
    assert "\x1b" not in graph.draw_ascii()


def test_a_label_that_is_false_is_still_drawn():
    assert "False" in svg_texts(chain("a", "b", label=False))


def test_pictures_need_no_graphviz_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    path = tmp_path / "graph"
    png = agent().draw_mermaid_png(output_file_path=str(path), max_retries=5)
    assert png.startswith(PNG)
    assert path.read_bytes() == png
    svg = agent().draw_svg(path)
    assert path.read_bytes() == svg.encode()
    assert agent().draw_png(path) is None
    assert path.read_bytes() == agent().draw_png() == png


def test_picture_options_take_effect():
    pictures = [
        agent().draw_png(),
        agent().draw_png(labels={"nodes": {"plan": "Think"}}),
        agent().draw_png(labels={"edges": {"redo": "try once more"}}),
        agent().draw_mermaid_png(background_color="transparent"),
        agent().draw_mermaid_png(padding=40),
        agent().draw_mermaid_png(node_colors=NodeStyles(default="fill:#ffdfba")),
    ]
    assert len(set(pictures)) == len(pictures)


def test_a_notebook_gets_a_picture():
    assert agent()._repr_mimebundle_()["image/png"].startswith(PNG)
    assert list(agent()._repr_mimebundle_(exclude=["image/png"])) == ["text/plain"]


def test_without_the_extra_only_text_is_drawn(monkeypatch):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    graph = agent()
    for draw in graph.draw_png, graph.draw_svg, graph.draw_mermaid_png:
        with pytest.raises(MissingExtraError, match=r"forkpoint\[draw\]"):
            draw()
    assert graph._repr_mimebundle_() == {"text/plain": graph.draw_ascii()}


def test_ascii_follows_the_flow(capsys):
    graph = chain("__end__", "检索", "__start__")
    graph.edges = [
        Edge("__start__", "检索"),
        Edge("检索", "检索", "again", conditional=True),
        Edge("检索", "__end__"),
    ]
    graph.print_ascii()
    assert capsys.readouterr().out.splitlines() == [
        "+-------+",
        "| START |",
        "+-------+",
        "  `--> 检索",
        "+------+",
        "| 检索 |",
        "+------+",
        "  |..> 检索  [again]",
        "  `--> END",
        "+-----+",
        "| END |",
        "+-----+",
    ]


def test_first_and_last_node_must_be_unambiguous():
    graph = agent()
    assert (graph.first_node().id, graph.last_node().id) == ("__start__", "__end__")
    graph.nodes["island"] = Node("island", "island")
    assert (graph.first_node(), graph.last_node()) == (None, None)


def test_json():
    graph = Graph(
        {"a": Node("a", "a", agent, {"defer": True}), "b": Node("b", "b")},
        [Edge("a", "b"), Edge("b", "a", "again", conditional=True)],
    )
    data = {"id": ["builtins", "function"], "name": "a"}
    assert json.loads(json.dumps(graph.to_json())) == {
        "nodes": [
            {"id": "a", "type": "runnable", "data": data, "metadata": {"defer": True}},
            {"id": "b"},
        ],
        "edges": [
            {"source": "a", "target": "b"},
            {"source": "b", "target": "a", "data": "again", "conditional": True},
        ],
    }


def test_an_edge_to_a_missing_node_is_named():
    with pytest.raises(ValueError, match="no node 'ghost'"):
        Graph({"a": Node("a", "a")}, [Edge("a", "ghost")]).draw_mermaid()
