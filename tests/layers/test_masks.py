import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from transformer_jax.layers.attention.masks import Mask

IDS = st.none() | st.lists(st.integers(0, 3), min_size=5, max_size=5)


@given(st.booleans(), IDS, IDS, st.none() | st.integers(0, 4))
def test_a_mask_allows_what_its_facts_say_pair_by_pair(causal, queries, keys, offset):
    arrays = (ids and np.array([ids]) for ids in (queries, keys))
    allowed = Mask(causal, *arrays, offset).dense(5, 5)
    allowed = np.ones((5, 5), bool) if allowed is None else np.asarray(allowed)[0]
    for q, k in itertools.product(range(5), repeat=2):
        is_later = causal and k > q + (offset or 0)
        is_padding = keys is not None and keys[k] == 0
        is_foreign = None not in (queries, keys) and queries[q] != keys[k]
        assert allowed[q, k] == (not (is_later or is_padding or is_foreign))
