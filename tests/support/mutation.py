"""Strategies that spoil a good input a little, so that a parser gets deep into it."""

import copy
from itertools import pairwise

from hypothesis import strategies as st

ODD = [None, True, False, 0, -1, 2, 1.5, 1e300, 10**30, "", " ", "2", "16.0", "a", "é\0", "\ud83d"]
ODD += [[], [None], [0], ["a"], [[]], [{}], {}, {"a": 1}, {"type": []}, float("nan")]
CUTS = st.lists(st.integers(0, 1 << 16), max_size=12)


def divided(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(edges)]


def _places(node):
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


@st.composite
def mutated(draw, document, odd=ODD):
    """The document with up to three of its values replaced or removed."""
    document = copy.deepcopy(document)
    for _ in range(draw(st.integers(0, 3))):
        if places := list(_places(document)):
            holder, key = places[draw(st.sampled_from(range(len(places))))]
            if draw(st.integers(0, 5)) == 5:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(draw(st.sampled_from(odd)))
    return document


@st.composite
def damaged(draw, data, words):
    """The bytes with up to three runs replaced, each by noise or by one of the format's words."""
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.sampled_from(range(len(data) + 1)))
        new = draw(st.sampled_from(words) | st.binary(max_size=2))
        data = data[:at] + new + data[at + draw(st.integers(0, 4)) :]
    return data
