"""What a translator from English keeps of its input: names, numbers, spans and capitals.

Usage: python -m benchmarks.copying RUN val.en val.de
"""

import json
import random
import re
import sys
from pathlib import Path

import sacrebleu

import transformer_jax as tj

NAMES = """Aurelio Bronwyn Chidi Dagny Eleftheria Farouk Gwendolyn Hyacinth Ismail Jacinta Kofi
Ludmila Mehmet Nkechi Oksana Padraig Quentin Rosalind Soren Takeshi Ulrike Vikram Wilhelmina Xavier
Yolanda Zoltan Amara Benedikt Cosima Dashiell Esperanza Fyodor Giovanna Henrik Imogen Joaquin
Katarzyna Lakshmi Marisol Nikolai""".split()  # noqa: SIM905
WITH_NAMES = (
    "{} is walking a dog in the park.",
    "A woman is talking to {}.",
    "A man and {} sit on a bench.",
    "{} plays the guitar.",
    "The children are waiting for {} outside.",
)
WITH_NUMBERS = (
    "A girl holds {} balloons.",
    "{} people are standing in a line.",
    "A player with the number {} is running.",
    "A man waits for bus {}.",
)
SPANS = ("{name}", "%s", "https://example.com/a?b=1", "someone@example.org", "<b>", "</b>")


def with_spans(sentence: str, chance: random.Random) -> tuple[str, list[str]]:
    """One word gets tags, and a variable or an address goes before another."""
    words, span = sentence.split(), chance.choice(SPANS[:4])
    tagged = chance.randrange(len(words))
    words[tagged] = f"<b>{words[tagged]}</b>"
    words.insert(chance.randrange(len(words)), span)
    return " ".join(words), [span, *SPANS[4:]]


def main(run: str, source: str, target: str) -> None:
    tj.tune_process()
    translate, chance = tj.load(run), random.Random(0)
    sources, references = (Path(path).read_text("utf-8").splitlines() for path in (source, target))

    def copied(templates: tuple[str, ...], words: list[str]) -> float:
        cases = [(template.format(word), word) for word in words for template in templates]
        outputs = translate([text for text, _ in cases])
        found = [re.search(rf"\b{x}\b", out) for (_, x), out in zip(cases, outputs, strict=True)]
        return sum(map(bool, found)) / len(found)

    def case_blind_bleu(texts: list[str]) -> float:
        return sacrebleu.corpus_bleu(translate(texts), [references], lowercase=True).score

    numbers = [str(chance.randrange(21, 10 ** chance.choice((2, 3, 4)))) for _ in range(100)]
    marked = [with_spans(sentence, chance) for sentence in sources]
    outputs = zip(marked, translate([text for text, _ in marked]), strict=True)
    once = [all(output.count(span) == 1 for span in spans) for (_, spans), output in outputs]
    figures = {
        "names": copied(WITH_NAMES, NAMES),
        "numbers": copied(WITH_NUMBERS, numbers),
        "spans": sum(once) / len(once),
        "bleu": case_blind_bleu(sources),
        "bleu_in_capitals": case_blind_bleu([sentence.upper() for sentence in sources]),
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
