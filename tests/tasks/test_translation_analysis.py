import sacrebleu

from transformer_jax.demo.grammar import sentence_pairs
from transformer_jax.tasks.text import translation_analysis

PAIRS = list(sentence_pairs(60))


def outputs(translate):
    return [
        {"source": source, "output": translate(n, target), "reference": target}
        for n, (source, target) in enumerate(PAIRS)
    ]


def without_first_word(text):
    return text.partition(" ")[2]


def test_the_worst_output_comes_first():
    rows = outputs(lambda n, text: {7: "???", 9: without_first_word(text)}.get(n, text))
    worst = translation_analysis.analyse(rows, None)["The worst outputs"]
    assert [row["source"] for row in worst[:2]] == [PAIRS[7][0], PAIRS[9][0]]
    assert [worst[0]["chrF"], worst[2]["chrF"]] == ["0.0", "100.0"]


def test_each_range_of_lengths_has_sacrebleus_score_of_its_examples():
    rows = outputs(lambda n, text: without_first_word(text))
    table = translation_analysis.analyse(rows, None)["Scores by the length of the source"]
    assert len(table) > 1
    assert sum(int(group["examples"]) for group in table) == len(rows)
    for group in table:
        low, high = map(int, group["words"].split(" to "))
        own = [row for row in rows if low <= len(row["source"].split()) <= high]
        bleu = sacrebleu.corpus_bleu([x["output"] for x in own], [[x["reference"] for x in own]])
        assert group["BLEU"] == f"{bleu.score:.1f}"


def test_a_further_reference_counts():
    rows = outputs(lambda n, text: "eins zwei drei vier" if n == 3 else text)
    rows[3]["reference 2"] = "eins zwei drei vier"
    assert translation_analysis.analyse(rows, None)["The worst outputs"][0]["chrF"] == "100.0"


def test_only_a_real_difference_on_the_same_examples_is_significant():
    def erring(remainder):
        return outputs(lambda n, text: without_first_word(text) if n % 2 == remainder else text)

    runs = {"even": erring(0), "odd": erring(1), "same": erring(0), "right": erring(None)}
    tables = translation_analysis.paired_bootstrap(runs | {"other data": erring(0)[1:]}, None)
    (table,) = tables.values()
    p_values = {row["run"]: row["p of BLEU"] for row in table}
    assert p_values.keys() == runs.keys()
    assert (p_values["even"], p_values["same"]) == ("", "1.000")
    assert float(p_values["right"]) < 0.01 < 0.05 < float(p_values["odd"])
