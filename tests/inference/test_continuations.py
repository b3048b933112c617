import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

import transformer_jax as tj
from tests import tiny
from transformer_jax.inference import prefix_trees
from transformer_jax.inference.continuations import score_continuations
from transformer_jax.inference.prefix_trees import Continuation
from transformer_jax.models.ensemble import Ensemble

SEQUENCES = st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=9), min_size=1, max_size=30)
QUERY = tiny.ids(12).tolist()
PAIRS = [
    *((QUERY, choice) for choice in ([1], [2], [1, 2, 3], [1, 2, 4], [1, 2, 3])),
    *(([3, 4], [token]) for token in range(tiny.VOCABULARY)),
    (tiny.ids(40, seed=1).tolist(), [5, 6]),
    ([7], tiny.ids(70, seed=2).tolist()),
]


@hypothesis.given(SEQUENCES, st.booleans())
def test_each_prediction_sees_exactly_the_tokens_before_it(sequences, may_branch):
    given = {n: Continuation(tuple(ids), len(ids) // 2) for n, ids in enumerate(sequences)}
    seen = []
    for arrays, predictions in prefix_trees.pack(given, 8, may_branch):
        index = np.arange(8)
        for n, numbers in predictions.items():
            seen.append(n)
            ids = sequences[n]
            for position, number in enumerate(numbers, len(ids) - len(numbers)):
                reader = arrays["readers"][number]
                visible = (index <= reader) & (reader < arrays["subtree_ends"])
                assert arrays["tokens"][visible].tolist() == ids[:position]
                assert arrays["positions"][visible].tolist() == list(range(position))
                assert (arrays["targets"][number], arrays["is_scored"][number]) == (
                    ids[position],
                    1,
                )
                assert may_branch or visible[reader - position + 1 : reader + 1].all()
    assert sorted(seen) == list(given)


def test_choices_share_their_query_and_short_questions_share_a_row():
    choices = [(q,) * 5 + (c, c, c) for q in (1, 2) for c in (7, 8, 9)]
    (row,) = prefix_trees.pack({n: Continuation(x, 3) for n, x in enumerate(choices)}, 32, True)
    assert np.count_nonzero(row.arrays["subtree_ends"]) == 2 * (5 + 3 * 2)


def one_by_one(models, prompt, scored):
    """Each run of 32 scored tokens, after as many others as fit the context of 32."""
    ids, logprob, is_greedy = prompt + scored, 0.0, True
    for first in range(len(prompt), len(ids), 32):
        window, count = ids[: first + 32][-33:], len(ids[first : first + 32])
        padded = np.pad(window[:-1], (0, 33 - len(window)))[None]
        probabilities = np.mean([_probabilities(model, padded)[0] for model in models], axis=0)
        rows, targets = probabilities[: len(window) - 1][-count:], window[-count:]
        logprob += np.log(rows[np.arange(count), targets]).sum()
        is_greedy &= rows.argmax(axis=1).tolist() == targets
    return logprob, is_greedy


@jax.jit
def _probabilities(model, ids):
    return jax.nn.softmax(model(ids))


@pytest.mark.parametrize(
    "members",
    [
        [{"kv_heads": 2, "value_embeddings": 1}, {"positions": "learned"}],
        [{"positions": "alibi", "attention": "window", "window": 5}],
    ],
    ids=["an ensemble, in trees", "a window, in sequences"],
)
def test_scores_equal_those_of_each_sequence_by_itself(members):
    models = [tiny.model(layers=1, **settings) for settings in members]
    found = score_continuations(
        Ensemble(models) if models[1:] else models[0], tj.make_mesh(), PAIRS
    )
    logprobs, is_greedy = zip(*(one_by_one(models, *pair) for pair in PAIRS), strict=True)
    assert [x.logprob for x in found] == pytest.approx(logprobs, abs=1e-3)
    assert tuple(x.is_greedy for x in found) == is_greedy
    assert any(is_greedy)
