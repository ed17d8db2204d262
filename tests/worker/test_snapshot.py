"""State comes back from JSON and named tensors as it was."""

import json
from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from gossipjob.io.snapshot import Snapshot

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
keys = scalars | st.tuples(st.integers())
trees = st.recursive(
    scalars | st.binary(max_size=3) | st.sets(keys, max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3)
    ),
)


def through_json(state):
    snapshot = Snapshot.of(state)
    return Snapshot(json.loads(json.dumps(snapshot.header)), snapshot.tensors).state()


@given(trees)
def test_plain_state_comes_back_as_it_was(tree):
    assert through_json({"tree": tree}) == {"tree": tree}


def test_tensors_arrays_and_counters_come_back_as_they_were():
    state = {
        1: torch.ones(2),
        "1": torch.eye(3).T.bfloat16(),
        "a": np.arange(3),
        "s": torch.eye(2).to_sparse(1),
    }
    torch.testing.assert_close(through_json(state), state)
    assert through_json({"counter": Counter("aab")})["counter"]["missing"] == 0
