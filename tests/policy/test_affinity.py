import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.policy.affinity import Affinity, choose_release
from stoker.spec.table import ReleaseEntry

TRICKY = ['"assistant"', '"user"', '{"', '"}', "}", "{", "\\", "é", " ", "assistant."]
texts = st.lists(st.sampled_from(TRICKY), max_size=6).map(lambda parts: f"<{''.join(parts)}>")
STYLES = [{}, {"separators": (",", ":")}, {"sort_keys": True}, {"indent": 2}]


def conversation_of(messages, **style):
    return Affinity(json.dumps(messages, **style).encode()).conversation


@given(
    st.lists(st.sampled_from(["system", "assistant"]), max_size=2),
    st.lists(texts, min_size=7, max_size=7),
    st.sampled_from(STYLES),
)
def test_every_turn_names_the_same_conversation(before, contents, style):
    roles = [*before, "user", "assistant", "user", "assistant", "user"]
    messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]
    turns = [messages[: len(before) + count] for count in (1, 3, 5)]
    assert len({conversation_of(turn, **style) for turn in turns}) == 1


@pytest.mark.parametrize("style", STYLES)
def test_a_reply_that_calls_a_tool_continues_the_conversation(style):
    first = [{"role": "user", "content": [{"type": "text", "text": "Weather?"}]}]
    call = {"id": "1", "function": {"name": "weather", "arguments": "{}"}}
    later = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Rain"}]
    assert conversation_of(first, **style) == conversation_of(first + later, **style)


def test_conversations_behind_one_system_prompt_and_greeting_differ():
    shared = [{"role": "system", "content": "x" * 200_000}, {"role": "assistant", "content": "Hi"}]
    asked = [[*shared, {"role": "user", "content": question}] for question in "ab"]
    assert conversation_of(asked[0]) != conversation_of(asked[1])


@pytest.mark.parametrize("filler", ["x", '"'])
def test_the_opening_is_found_wherever_it_ends_in_a_long_prompt(filler):
    for size in range(4000, 4120):
        first = [{"role": "user", "content": filler * size}]
        later = [{"role": "assistant", "content": "y" * 9000}, {"role": "user", "content": "?"}]
        assert conversation_of(first) == conversation_of(first + later)


@given(st.lists(st.sampled_from([*TRICKY, "[", "]"])), st.sampled_from(["", "["]))
def test_any_bytes_have_an_opening(parts, first):
    prompt = (first + "".join(parts)).encode()
    assert 0 <= Affinity(prompt).opening <= len(prompt)


def releases(share):
    return [
        ReleaseEntry(1, "vllm", "generate", "m", share=1 - share),
        ReleaseEntry(2, "vllm", "generate", "m", share=share, on_trial=True),
    ]


def test_raising_a_share_only_moves_conversations_to_the_candidate():
    conversations = [Affinity(b'"%d"' % number).conversation for number in range(2000)]
    before = set()
    for share in (0, 0.1, 0.25, 0.5, 1):
        entries = releases(share)
        moved = {c for c in conversations if choose_release(entries, c).id == 2}
        assert len(moved) / 2000 == pytest.approx(share, abs=0.03 if 0 < share < 1 else 0)
        assert moved >= before
        before = moved


def test_a_release_without_a_share_gets_nothing():
    assert choose_release(releases(0)[1:], 7) is None
