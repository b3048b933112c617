from collections import Counter

import numpy as np
import pytest

from transformer_jax.data.pipeline.batches import BatchSize, ExampleBatches, StreamBatches
from transformer_jax.data.pipeline.draws import Weighted
from transformer_jax.data.pipeline.examples import Listed
from transformer_jax.data.pipeline.store import MemoryStore
from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

TOKENIZER = Tokenizer(bpe.learn_characters(["ab"], None))


def numbered(first, count, lengths=(3, 5, 8)):
    """Examples each of whose tokens is the example's own number."""
    rows = (np.full(lengths[n % len(lengths)], first + n) for n in range(count))
    return Listed([{"inputs": row, "number": row[0]} for row in rows], ["number"])


def mixed(weights, size=BatchSize(tokens=192), pack=True):  # noqa: B008
    corpora = numbered(1000, 300), numbered(2000, 30, (4, 60))
    return ExampleBatches(list(map(Weighted, "ab", weights, corpora)), size, 64, pack, seed=3)


def numbers(batches, steps):
    return [n for step in steps for n in batches.get(step)["number"].ravel().tolist() if n]


@pytest.mark.parametrize("pack", [True, False])
def test_without_weights_each_epoch_has_every_example_of_every_corpus_once(pack):
    batches = mixed([None, None], pack=pack)
    for first in (0, 10**9 * batches.per_epoch):
        found = numbers(batches, range(first, first + batches.per_epoch))
        assert sorted(found) == [*range(1000, 1300), *range(2000, 2030)]


@pytest.mark.parametrize("pack", [True, False])
def test_weights_are_shares_of_the_tokens(pack):
    batches = mixed([1, 3], pack=pack)
    tokens = np.concatenate(
        [batches.get(n)["inputs"].ravel() for n in range(8 * batches.per_epoch)]
    )
    assert np.mean(tokens[tokens > 0] >= 2000) == pytest.approx(0.75, abs=0.02)


def test_with_a_batch_size_each_batch_has_each_corpus_by_its_weight():
    corpora = [
        Weighted("a", 1, numbered(1000, 290, [4])),
        Weighted("b", 3, numbered(2000, 30, [4])),
    ]
    batches = ExampleBatches(corpora, BatchSize(examples=16), 64, pack=False)
    assert {sum(n >= 2000 for n in numbers(batches, [step])) for step in range(30)} == {12}


def test_a_corpus_of_little_weight_is_read_to_its_end_before_any_of_it_again():
    corpora = [
        Weighted("a", 1, numbered(1000, 300, [4])),
        Weighted("b", 3, numbered(2000, 20, [4])),
    ]
    batches = ExampleBatches(corpora, BatchSize(examples=16), 64, pack=False)
    counts = Counter(n for n in numbers(batches, range(3 * batches.per_epoch)) if n < 2000)
    assert (len(counts), set(counts.values())) == (3 * 320 // 4, {1})


def streamed():
    stores = [
        MemoryStore([(letter * size,)] * 4, TOKENIZER) for letter, size in (("a", 900), ("b", 200))
    ]
    corpora = list(map(Weighted, "ab", (1, 4), stores))
    return StreamBatches(corpora, TOKENIZER, BatchSize(examples=10), 8, documents=4)


def test_documents_are_mixed_by_their_weights():
    batches = streamed()
    text = "".join(TOKENIZER.decode(batches.get(n)["targets"].ravel()) for n in range(60))
    assert text.count("b") / len(text) == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("make", [lambda: mixed([1, 3]), streamed])
def test_hosts_that_each_read_some_rows_get_the_whole_batch_at_any_step(make):
    for step in (0, 7, 12345):
        whole = make().get(step)
        rows = len(whole["inputs"])
        picks = np.array_split(np.arange(rows + 3), 3)  # The last rows are padding.
        parts = [make().get(step, lambda _, own=own: own) for own in picks]
        for name, array in whole.items():
            joined = np.concatenate([part[name] for part in parts])
            assert np.array_equal(joined[:rows], array)
            assert not joined[rows:].any()


def test_a_mixture_has_no_more_shapes_than_its_first_steps_show():
    batches = mixed([1, 3])
    shapes = [batches.get(step)["inputs"].shape for step in range(2 * batches.per_epoch)]
    assert sorted(set(shapes)) == sorted(shapes[step] for step in batches.first_steps())
