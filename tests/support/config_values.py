"""Hypothesis strategies for what a config can hold."""

from hypothesis import strategies as st

KEYS = st.sampled_from(["a", "b", "stage", "on", "two words", "名"])
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False, allow_infinity=False),
    st.sampled_from(["auto", "no", "1e-4", "a: b # c", "it's", "x, }"]),
    st.text(st.characters(exclude_categories=["Cs"]), max_size=6),
)
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8)
