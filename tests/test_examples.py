import os
import runpy
from pathlib import Path

import pytest
from langchain_core.callbacks import BaseCallbackHandler

from support.programs import output_of_example

EXAMPLES = Path(__file__).parent.parent / "examples"

OUTPUTS = {
    "chatbot": [
        "you: I am planning a trip to Lisbon.",
        "bot: You said: I am planning a trip to Lisbon.",
        "you: What should I eat there?",
        "bot: You said: I am planning a trip to Lisbon. / What should I eat there?",
        "-- back to the end of the first turn --",
        "you: What should I pack?",
        "bot: You said: I am planning a trip to Lisbon. / What should I pack?",
        "old branch: 4 messages, last question 'What should I eat there?'",
        "new branch: 4 messages, last question 'What should I pack?'",
    ],
    "approval_agent": [
        "Refund 40 EUR for order 17? False -> The refund was declined.",
        "Refund 40 EUR for order 17? True -> Refunded 40 EUR.",
    ],
    "map_reduce": [
        "commonest: [('step', 3), ('any', 2)]",
        "recorded: {'save': 1, 'every': 1, 'step': 1}",
        "recorded: {'replay': 1, 'any': 1, 'step': 1}",
        "recorded: {'fork': 1, 'any': 1, 'step': 1}",
    ],
    "crash_and_resume": [
        "running reserve",
        "running charge",
        "running pack",
        "crashed before finishing: pack",
        "running pack",
        "running ship",
        "done: reserve charge pack ship",
    ],
}


@pytest.mark.parametrize("name", OUTPUTS)
@pytest.mark.slow
def test_an_example_runs_as_a_script(name, tmp_path):
    assert output_of_example(EXAMPLES / f"{name}.py", tmp_path) == OUTPUTS[name]


class Listener(BaseCallbackHandler):
    def __init__(self):
        self.prompts, self.tokens = [], []

    def on_chat_model_start(self, serialized, messages, **details):
        self.prompts.append([message.text for message in messages[0]])
        self.tokens.append([])

    def on_llm_new_token(self, token, **details):
        self.tokens[-1].append(token)


@pytest.mark.skipif(
    not os.environ.get("FORKPOINT_TEST_REAL_MODEL"),
    reason="downloads a model; set FORKPOINT_TEST_REAL_MODEL=1",
)
@pytest.mark.timeout(900)
def test_the_chatbot_streams_and_forks_with_a_real_model(capsys):
    from langchain_huggingface import ChatHuggingFace, HuggingFacePipeline

    pipeline = HuggingFacePipeline.from_model_id(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        task="text-generation",
        pipeline_kwargs={"max_new_tokens": 24},
    )
    listener = Listener()
    main = runpy.run_path(str(EXAMPLES / "chatbot.py"))["main"]
    main(ChatHuggingFace(llm=pipeline, callbacks=[listener]))

    printed = capsys.readouterr().out
    replies = ["".join(tokens) for tokens in listener.tokens]
    assert all(len(tokens) > 2 for tokens in listener.tokens)
    assert all(f"bot: {reply}\n" in printed for reply in replies)
    first_turn = ["I am planning a trip to Lisbon.", replies[0]]
    assert listener.prompts == [
        first_turn[:1],
        [*first_turn, "What should I eat there?"],
        [*first_turn, "What should I pack?"],
    ]
    assert printed.splitlines()[-2:] == OUTPUTS["chatbot"][-2:]
    print(printed)  # For reading the conversation with pytest -rP.
