"""A run's spans are sampled together."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from forkpoint.graph import START, StateGraph


class AllBut(sampling.Sampler):
    def __init__(self, unwanted):
        self.unwanted = unwanted

    def should_sample(self, parent_context, trace_id, name, *rest, **options):
        chosen = sampling.ALWAYS_OFF if name == self.unwanted else sampling.ALWAYS_ON
        return chosen.should_sample(parent_context, trace_id, name, *rest, **options)

    def get_description(self):
        return f"all but {self.unwanted}"


@pytest.mark.parametrize(
    ("unwanted", "exported"),
    [("run outer", []), (None, ["chat", "task n", "run inner", "task n", "run outer"])],
)
def test_spans_inside_a_run_follow_its_sampling(monkeypatch, unwanted, exported):
    provider, spans = TracerProvider(sampling.ParentBased(AllBut(unwanted))), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)

    def graph(name, node):
        return StateGraph(dict).add_node("n", node).add_edge(START, "n").compile(name=name)

    def chat(state):
        trace.get_tracer("app").start_span("chat").end()

    graph("outer", graph("inner", chat)).invoke({})
    assert [span.name for span in spans.get_finished_spans()] == exported
