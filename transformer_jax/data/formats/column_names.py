"""Common column names, and the field of a record that each one suggests."""

import re
import unicodedata

TEXT_NAMES = "text sentence content body review comment tweet message document article story"
FIELD_NAMES = {
    field: names.split()
    for field, names in {
        "text": f"{TEXT_NAMES} transcription transcript reviewtext commenttext",
        "source": "instruction prompt question src sourcetext source input inputs inputtext query "
        "article document dialogue text",
        "target": "target tgt trg targets targettext output response completion answer summary "
        "highlights translation",
        "prompt": "prompt instruction question query input",
        "messages": "messages conversations conversation",
        "label": "label goldlabel sentiment class category isduplicate score target intent topic "
        "emotion labels topics categories",
        "sentence1": "sentence1 premise question1 text1 sentencea texta question",
        "sentence2": "sentence2 hypothesis question2 text2 sentenceb textb sentence",
        "question": "question query",
        "context": "context passage paragraph",
        "answer": "answer answertext",
        "file": "file path filename filepath image audio imagepath audiopath",
        "sequence": "sequence input",
        "labels": "labels label dssp3",
        "mask": "mask cb513mask",
        "user": "user userid customer customerid reviewerid visitorid sessionid uid",
        "item": "item itemid movie movieid product productid asin sku",
        "time": "time timestamp date datetime unixreviewtime createdat orderdate",
        "word": "word words token tokens form",
        "tag": "tag tags nertags nertag ner label labels upos",
    }.items()
}
"""For each field of a record, the names of the columns that hold it, the likeliest first."""
ID_NAME = re.compile(
    r"(.*[_ .-])?(?i:id|idx|index|uuid|guid)|.*[a-z](Id|ID)|(?i:row|no\.?|nr\.?|#)"
)
PANDAS_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__")
METADATA = {
    *("url", "link", "date", "time", "timestamp", "score", "rating", "stars", "similarity"),
    *("lang", "language", "split", "license", "licence", "attribution", "credit", "author"),
    *("category", "genre", "meta", "metadata", "speaker", "user", "username", "filename"),
}
"""Columns that describe a row, and are not its content."""
LANGUAGES = set(
    re.findall(
        r"\w+",
        """arabic bengali chinese czech danish dutch english farsi finnish french german greek
        hebrew hindi hungarian indonesian italian japanese korean norwegian persian polish
        portuguese romanian russian spanish swahili swedish tamil thai turkish ukrainian urdu
        vietnamese deutsch englisch français anglais español inglés italiano português русский
        ar bg bn cs da de el en es et fa fi fr he hi hu it ja ko lt lv nl no pl pt ro ru sk sv sw
        ta th tr uk ur vi zh ara deu eng fas fra ger hin ita jpn kor pes por rus spa zho""",
    )
)
_HEADER_WORDS = {name for names in FIELD_NAMES.values() for name in names} | METADATA | {"title"}


def key(title: str) -> str:
    """Normalises a column name, so that `User ID`, `user_id` and `userId` are equal."""
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", title).casefold())


def is_id_name(title: str) -> bool:
    return bool(ID_NAME.fullmatch(title.strip()) or PANDAS_INDEX.fullmatch(title.strip()))


def is_usual_name(title: str) -> bool:
    """Whether a cell is a name that columns often have, such as `tweet`, `English` or `en-GB`."""
    words = re.findall(r"[^\W_]+", title.casefold())
    if not (words and looks_like_name(title)):
        return is_id_name(title)
    is_language = words[0] in LANGUAGES and (
        len(words) == 1 or bool(re.fullmatch(r"\w+([-_]\w{2,4}| \(.*\))", title.strip()))
    )
    all_known = all(word in _HEADER_WORDS or word in LANGUAGES for word in words)
    return is_language or all_known or key(title) in _HEADER_WORDS or is_id_name(title)


def looks_like_name(title: str) -> bool:
    """Whether a cell could be a column's name: a few words, and no sentence or number."""
    title = title.strip()
    return len(title) <= 40 and len(title.split()) <= 4 and not re.search(_NO_NAME, title)


_NO_NAME = re.compile(r"[.!?。！？؟…,]$|^[\W\d]+$")


def match_names(header: list[str], fields: tuple[str, ...]) -> list[int | None]:
    """For each field, the column whose name says that it holds it, if there is one."""
    titles = [key(title) for title in header]
    found: list[int | None] = []
    for field in fields:
        names = FIELD_NAMES.get(field, [key(field)])
        matches = (titles.index(name) for name in names if name in titles)
        found.append(next((index for index in matches if index not in found), None))
    return found
