import numpy as np
import pytest

import transformer_jax as tj
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.histories import read_histories

HISTORIES = [[f"i{(user + n) % 30}" for n in range(5 + user % 4)] for user in range(90)]
SETTINGS = {"model.layers": 1, "model.width": 16, "model.context": 4, "model.dropout": 0}


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "histories.txt"
    path.write_text("".join(f"{user} {' '.join(items)}\n" for user, items in enumerate(HISTORIES)))
    return path


@pytest.fixture(scope="module")
def recommend(tmp_path_factory, lines):
    settings = SETTINGS | {"data.train": lines, "train.steps": 80, "optimizer.learning_rate": 0.02}
    return tj.load(tj.train("recommendation", tmp_path_factory.mktemp("run"), settings))


@pytest.mark.parametrize("time", ["{}", "2024-03-{:02} 10:00"])
def test_rows_of_events_in_any_order_and_lines_give_the_same_histories(time, lines, tmp_path):
    events = [
        (u, item, time.format(n + 5))
        for u, own in enumerate(HISTORIES)
        for n, item in enumerate(own)
    ]
    rows = [
        f"{u},{item},4.5,{time}\n" for u, item, time in np.random.default_rng(0).permutation(events)
    ]
    (tmp_path / "a.csv").write_text("userId,movieId,rating,timestamp\n" + "".join(rows))
    (tmp_path / "b.txt").write_text("".join(f"{', '.join(items)}\n" for items in HISTORIES))
    for path in (tmp_path / "a.csv", tmp_path / "b.txt", lines):
        assert sorted(list(own.items) for own in read_histories(str(path), DataConfig())) == sorted(
            HISTORIES
        )


def test_the_last_two_items_are_never_trained_on(lines):
    experiment = tj.prepare("recommendation", SETTINGS | {"data.train": lines, "train.epochs": 1})
    names = experiment.task.facts["items"]
    targets = [names[n] for b in experiment.batches() for n in b["targets"][b["weights"] > 0]]
    assert sorted(targets) == sorted(item for own in HISTORIES for item in own[1:-2])


def test_the_next_item_comes_first_and_popularity_is_scored_by_brute_force(recommend, tmp_path):
    found = recommend("i3 i4 i5", top_k=28)
    assert (found[0], len(found), {"i3", "i4", "i5"} & set(found)) == ("i6", 27, set())
    assert recommend([["i3", "i4", "i5"], ["i9"]])[0] == recommend(["i3", "i4", "i5"]) == found[:10]
    trained, gains = [item for own in HISTORIES for item in own[:-2]], []
    for *before, last in HISTORIES:
        rank = sum(trained.count(i) >= trained.count(last) for i in set(trained) - set(before))
        gains.append((rank <= 10) / np.log2(rank + 1))
    scores = recommend.evaluate()
    assert (scores["examples"], scores["ndcg_10"]) == (90, 1)
    assert scores["popularity_ndcg_10"] == pytest.approx(np.mean(gains))
    assert recommend.plot("i3", tmp_path / "a.png")[0]["items"][0]["item"] == "i4"


def test_an_unknown_item_is_named_with_its_input_or_line(recommend, tmp_path):
    with pytest.raises(tj.UserError, match="Input 2: the item 'x' is unknown"):
        recommend([["i1"], ["i1", "x"]])
    (tmp_path / "a.txt").write_text("u1 i1 i2 i3\n\nu2 i1 x i2\n")
    with pytest.raises(tj.UserError, match=r"a\.txt, line 3: the item 'x'"):
        recommend.task.read(str(tmp_path / "a.txt"), DataConfig())
