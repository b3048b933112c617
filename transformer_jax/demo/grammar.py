"""Synthetic English-German sentences from a small grammar.

The German needs what word-for-word translation lacks: articles and adjectives follow gender and
case, the verb comes second, a participle comes last, and after "weil" the verb moves to the end.
"""

import random
from typing import NamedTuple

MASCULINE, FEMININE, NEUTER = range(3)
NOMINATIVE, ACCUSATIVE, DATIVE = range(3)

# By case, then by gender.
DEFINITE = (("der", "die", "das"), ("den", "die", "das"), ("dem", "der", "dem"))
INDEFINITE = (("ein", "eine", "ein"), ("einen", "eine", "ein"), ("einem", "einer", "einem"))
ENDING_AFTER_DEFINITE = (("e", "e", "e"), ("en", "e", "e"), ("en", "en", "en"))
ENDING_AFTER_INDEFINITE = (("er", "e", "es"), ("en", "e", "es"), ("en", "en", "en"))

NOUNS = (
    ("dog", "Hund", MASCULINE),
    ("man", "Mann", MASCULINE),
    ("teacher", "Lehrer", MASCULINE),
    ("bird", "Vogel", MASCULINE),
    ("king", "König", MASCULINE),
    ("cat", "Katze", FEMININE),
    ("woman", "Frau", FEMININE),
    ("mouse", "Maus", FEMININE),
    ("goat", "Ziege", FEMININE),
    ("queen", "Königin", FEMININE),
    ("child", "Kind", NEUTER),
    ("horse", "Pferd", NEUTER),
    ("girl", "Mädchen", NEUTER),
    ("sheep", "Schaf", NEUTER),
)
ADJECTIVES = (
    ("small", "klein"),
    ("big", "groß"),
    ("young", "jung"),
    ("clever", "klug"),
    ("hungry", "hungrig"),
    ("happy", "glücklich"),
    ("sad", "traurig"),
)
TIMES = (("today", "heute"), ("now", "jetzt"), ("sometimes", "manchmal"))


class Verb(NamedTuple):
    english: str
    english_participle: str
    german: str
    german_participle: str
    case: int


VERBS = (
    Verb("sees", "seen", "sieht", "gesehen", ACCUSATIVE),
    Verb("finds", "found", "findet", "gefunden", ACCUSATIVE),
    Verb("hears", "heard", "hört", "gehört", ACCUSATIVE),
    Verb("loves", "loved", "liebt", "geliebt", ACCUSATIVE),
    Verb("visits", "visited", "besucht", "besucht", ACCUSATIVE),
    Verb("helps", "helped", "hilft", "geholfen", DATIVE),
    Verb("thanks", "thanked", "dankt", "gedankt", DATIVE),
    Verb("trusts", "trusted", "vertraut", "vertraut", DATIVE),
)


def _noun_phrase(rng: random.Random, case: int) -> tuple[str, str]:
    english, german, gender = rng.choice(NOUNS)
    definite = rng.random() < 0.5
    if rng.random() < 0.5:
        adjective, stem = rng.choice(ADJECTIVES)
        ending = (ENDING_AFTER_DEFINITE if definite else ENDING_AFTER_INDEFINITE)[case][gender]
        english, german = f"{adjective} {english}", f"{stem}{ending} {german}"
    article = (DEFINITE if definite else INDEFINITE)[case][gender]
    return f"{'the' if definite else 'a'} {english}", f"{article} {german}"


def _clause(rng: random.Random, subordinate: bool) -> tuple[str, str]:
    verb = rng.choice(VERBS)
    (subject, subjekt), (thing, objekt) = (_noun_phrase(rng, c) for c in (NOMINATIVE, verb.case))
    english, finite, rest = f"{subject} {verb.english} {thing}", verb.german, objekt
    if rng.random() < 0.3:
        english = f"{subject} has {verb.english_participle} {thing}"
        finite, rest = "hat", f"{objekt} {verb.german_participle}"
    if subordinate:
        return f"because {english}", f"weil {subjekt} {rest} {finite}"
    if rng.random() < 0.3:
        time, zeit = rng.choice(TIMES)
        return f"{time} {english}", f"{zeit} {finite} {subjekt} {rest}"
    return english, f"{subjekt} {finite} {rest}"


def sentence_pairs(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """Pairs with distinct English sides, so that any split of them shares no sentence."""
    rng = random.Random(seed)
    pairs: dict[str, str] = {}
    while len(pairs) < count:
        english, german = _clause(rng, subordinate=False)
        if rng.random() < 0.3:
            reason, grund = _clause(rng, subordinate=True)
            english, german = f"{english} {reason}", f"{german}, {grund}"
        pairs[f"{english[0].upper()}{english[1:]}."] = f"{german[0].upper()}{german[1:]}."
    return list(pairs.items())
