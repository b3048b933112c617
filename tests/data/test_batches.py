import collections

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import transformer_jax as tj
from tests import tiny
from transformer_jax.data.pipeline import batches as batches_module
from transformer_jax.data.pipeline.batches import BatchSize, ExampleBatches, StreamBatches, stream
from transformer_jax.data.pipeline.examples import Listed, Pairs, Windows, read_windows
from transformer_jax.data.pipeline.store import MemoryStore
from transformer_jax.data.tokenizers import bpe
from transformer_jax.data.tokenizers.tokenizer import Tokenizer

TOKENIZER = Tokenizer(bpe.learn_characters(["abc"], None))
text = st.text("abc", min_size=1, max_size=40)
sizes = st.builds(BatchSize, tokens=st.integers(1, 400)) | st.builds(BatchSize, st.integers(1, 9))


def stored(records, tokenizer=TOKENIZER):
    return MemoryStore(records, tokenizer)


def pair_batches(records, size, pack, seed=0):
    pairs = Pairs(stored(records), TOKENIZER, 64)
    return ExampleBatches(pairs, size, 64, pack, seed)


def epoch(batches, number=0):
    return list(stream(batches, number * batches.per_epoch, (number + 1) * batches.per_epoch))


@given(st.lists(st.tuples(text, text), min_size=1, max_size=60), sizes, st.booleans())
def test_an_epoch_has_each_pair_exactly_once_in_a_few_shapes(records, size, pack):
    batches, found = epoch(pair_batches(records, size, pack), 1), []
    for batch in batches:
        assert np.array_equal(batch["weights"], batch["segments"] > 0)
        for row, segments in enumerate(batch["segments"]):
            for number in range(1, segments.max() + 1):
                source = batch["source"][row][batch["source_segments"][row] == number]
                inputs, targets = (batch[k][row][segments == number] for k in ("inputs", "targets"))
                assert inputs.tolist() == [TOKENIZER.start, *targets[:-1]]
                assert source[-1] == targets[-1] == TOKENIZER.end
                found.append((TOKENIZER.decode(source), TOKENIZER.decode(targets)))
        if size.tokens and len(batch["source"]) > 1:
            assert max(batch["source"].size, batch["targets"].size) <= size.tokens
    assert sorted(found) == sorted(records)
    assert len({(batch["source"].shape, batch["targets"].shape) for batch in batches}) <= 4


@given(st.lists(text, min_size=1, max_size=20), sizes, st.integers(2, 16), st.booleans())
def test_an_epoch_predicts_each_token_of_each_document_once(documents, size, context, joined):
    store = stored([(document,) for document in documents])
    if joined:
        batches = StreamBatches(store, TOKENIZER, size, context, documents=2)
    else:
        batches = ExampleBatches(Windows(store, TOKENIZER, context), size, context, True)
    found = []
    for batch in epoch(batches):
        real, segments = batch["weights"] > 0, batch["segments"]
        found += zip(batch["inputs"][real], batch["targets"][real], strict=True)
        after_an_end = (batch["targets"][:, :-1] == TOKENIZER.end) & real[:, 1:]
        assert (segments[:, 1:] != segments[:, :-1])[after_an_end].all()
    expected = []
    for ids in TOKENIZER.encode_batch(documents):
        expected += zip([TOKENIZER.start, *ids], [*ids, TOKENIZER.end], strict=True)
    assert sorted(found) == sorted(expected)


@pytest.fixture(scope="module")
def many():
    lengths = np.random.default_rng(0).integers(3, 25, 6000)
    return [("a" * n, "b" * (n + i % 3)) for i, n in enumerate(lengths)]


@pytest.mark.parametrize("pack", [False, True])
def test_hosts_read_disjoint_rows_of_the_same_batch(many, pack):
    batches = pair_batches(many, BatchSize(tokens=500), pack)
    whole = batches.get(7)
    halves = [batches.get(7, lambda rows, h=h: np.arange(h, rows + 2, 2)) for h in range(2)]
    for name, array in whole.items():
        for host, half in enumerate(halves):
            own = array[host::2]
            assert np.array_equal(half[name][: len(own)], own)
            assert not half[name][len(own) :].any()


def test_the_order_is_global_and_changes_with_the_epoch_and_the_seed():
    store = stored([("a" * 50_000,), ("b" * 50_000,)])
    first, other = (StreamBatches(store, TOKENIZER, BatchSize(64), 8, 2, seed) for seed in (0, 1))
    start = first.get(0)["targets"]
    assert 0.25 < np.mean(start == TOKENIZER.encode("a")[0]) < 0.75
    assert np.array_equal(start, first.get(0)["targets"])
    assert not np.array_equal(start, first.get(first.per_epoch)["targets"])
    assert not np.array_equal(start, other.get(0)["targets"])
    assert sum(batch["weights"].sum() for batch in epoch(first)) == store.total


def test_packed_rows_are_mostly_full(many):
    batches = epoch(pair_batches(many, BatchSize(tokens=2000), pack=True))
    assert np.mean([batch["weights"].mean() for batch in batches]) > 0.85


def test_an_end_token_within_a_document_is_read_and_does_not_begin_another():
    tokenizer = TOKENIZER.with_settings(split_special_tokens=False)
    (a, b), start, end = tokenizer.encode("ab"), tokenizer.start, tokenizer.end
    store = stored([("a</s>b",), ("b",)], tokenizer)
    found = read_windows(store, tokenizer, np.array([0]), np.array([store.total]))
    assert found["inputs"].tolist() == [start, a, end, b, start, b]
    assert found["begins"].nonzero()[0].tolist() == [0, 4]


@hypothesis.given(st.lists(st.integers(1, 12), min_size=2, max_size=30), st.integers(2, 16))
def test_the_most_documents_in_a_row_are_those_of_a_search_of_every_window(lengths, context):
    owners = np.repeat(np.arange(len(lengths)), lengths)
    expected = max(len(set(owners[start : start + context])) for start in range(len(owners)))
    assert batches_module._max_documents(np.array(lengths), context) == expected


def test_a_batch_gives_the_lengths_of_its_packed_documents(documents_file):
    settings = {"data.train": documents_file, **tiny.SETTINGS}
    for batch in tj.prepare("language-model", settings).batches(multiple=3):
        for ids, lengths in zip(batch["segments"], batch["segment_lengths"], strict=True):
            assert lengths[lengths > 0].tolist() == list(collections.Counter(ids[ids > 0]).values())


def test_peeking_finds_the_longest_rows_however_rare():
    examples = Listed([{"inputs": np.ones(n, int)} for n in [4] * 200 + [60] * 4])
    rows, row = batches_module.peek(ExampleBatches(examples, BatchSize(examples=4), 64, False))
    assert (rows, row["inputs"].shape) == (4, (1, 64))


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40), sizes, st.booleans())
def test_an_array_for_each_example_lines_up_with_its_segment_id(lengths, size, pack):
    listed = [
        {"inputs": np.full(length, n), "pair": [n, length], "weights": 1.0}
        for n, length in enumerate(lengths)
    ]
    batches, found = ExampleBatches(Listed(listed, ("pair", "weights")), size, 64, pack), []
    for step in range(batches.per_epoch):
        batch = batches.get(step, lambda rows: np.arange(rows + 1))
        assert batch["weights"].sum(axis=1).tolist() == batch["segments"].max(axis=1).tolist()
        for row, index in np.argwhere(batch["weights"]):
            n, length = batch["pair"][row, index]
            assert (
                batch["inputs"][row][batch["segments"][row] == index + 1].tolist() == [n] * length
            )
            found.append(n)
    assert sorted(found) == list(range(len(lengths)))
