"""Where sentences, paragraphs and lines start, found for a whole batch of texts by a few passes of NumPy.

The rules need no language setting, and look only at the words on either side of a stop.
"""

import re
from functools import cache
from typing import Literal

import numpy as np

from maskloom.inputs.joined_texts import JoinedTexts, windows

SPLITS = ("sentence", "paragraph", "line", "none")

CHARACTERS = {
    "space": " \t\r\v\f\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B))),
    "pause": ",;:，、；：",
    "closer": ")]}”’»›」』）】》〉〕］",
    "quote": "\"'“«‘",
    "stop": "!?\u037e‼⁇⁈⁉．",
    # Full stops of Chinese and Japanese, India, Armenian, Arabic, Syriac, Ethiopic, Myanmar, Khmer, Tibetan,
    # Mongolian, Canadian syllabics, Vai and Javanese.
    "sure stop": "。！？｡।॥։؟۔܁።፧။។៕།༎᠃᙮꘎꧉",
}

# The words that tell whether a period ends a sentence. Each is cut to the 7 bytes of UTF-8 that are looked up.
TITLES = """
    Mr Mrs Ms Mx Messrs Mme Mlle Dr Drs Dra Prof Rev Revd Hon Rt Fr Br Msgr Sra Srta Sta Ste Hr Dott Ing Mgr Smt
    Gen Col Lt Lieut Maj Capt Cpt Cmdr Cdr Adm Sgt Cpl Pvt Brig Gov Sen Rep Pres Supt Insp Asst Mt Ft
    vs cf viz eg ie bzw vgl sog inkl ул им св тов др
"""
"""A period after one of these does not end a sentence."""

ABBREVIATIONS = """
    St Jr Sr Inc Ltd Co Corp Cos Bros Pty Pvt Dept Univ Assn Assoc Inst Ave Blvd Rd Hwy Sq Esq Ph Phil Sc Ed Eds
    Calif Fla Wm Chas Thos Geo Th Ch Yu Sh Int Natl Intl Acad Soc Sci Proc Mus Lit Eng Tech Div Govt Mfg Cie Rs
    etc al ed eds est approx ca lit trans incl esp feat var subsp ssp spp sp syn pron abbr orig resp dept govt pl
    usw evtl ggf geb bzgl env гг см тыс млн руб
"""
"""A period after one of these ends a sentence only if one of the `OPENERS` follows."""

BEFORE_NUMBERS = """
    No Nos no nos Nr nr Vol Vols vol vols pp Op op Fig Figs fig figs Eq Eqs eq Art art Sec sec Sect Chap chap ch Pt pt
    Ep Ex Ref Tab Abb Abs Bd Ca Est Reg Cap Stat Supp App Cir para fol fl ver Ver Tel Ext pop max min
    Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec стр рис
"""
"""These count as abbreviations only if a digit follows."""

OPENERS = """
    The This That These Those There Then They Their He His She Her It Its We Our You In On At As An After Before
    During However But And When While Since For From With By If Some Many Most Both Althoug Despite Later Today Other
    What Each All Also Thus Because Der Das Sie Er Es Il Elle Les Он Она Это
"""
"""Capitalised, these start a sentence and hardly ever continue a name."""

AFTER_ORDINALS = """
    Januar Jänner Februar März April Mai Juni Juli August Oktober Septemb Novembe Dezembe Jahrhun
"""
"""A number and a period before one of these is an ordinal, as in the German "3. Mai"."""

# Every byte gets the kind of its character. Letters come first and breaks last, so that one comparison finds each.
LOWER, UPPER, CASELESS, DIGIT, OTHER, END, PAUSE, CLOSER, QUOTE, SPACE, NEWLINE, PERIOD, STOP, SURE_STOP = range(14)
_BLANK = (SPACE, NEWLINE)
_CITATIONS = re.compile(rb"(?:\[[\w ]{1,16}\]){1,8}")


def find_starts(texts: JoinedTexts, split: str) -> np.ndarray:
    """Where each sentence, paragraph or line has its first visible byte in `texts.data`, ascending.

    The first one of each text is left out.
    """
    if split == "none":
        return np.empty(0, np.int64)
    kinds = _classify(texts)
    breaks = np.flatnonzero(kinds >= NEWLINE)
    is_newline = kinds[breaks] == NEWLINE
    starts = _skip(kinds, breaks[is_newline] + 1, _BLANK)
    if split != "line":
        starts = starts[1:][starts[1:] == starts[:-1]]
    if split == "sentence":
        starts = np.concatenate([starts, _after_stops(texts, kinds, breaks[~is_newline])])
    starts = np.sort(starts[kinds[starts] != END], kind="stable")
    openings = _skip(kinds, texts.begins, _BLANK)
    return starts[(np.diff(starts, prepend=0) > 0) & (starts != openings[texts.part_of(starts)])]


def _after_stops(texts: JoinedTexts, kinds: np.ndarray, stops: np.ndarray) -> np.ndarray:
    stops = stops[kinds[stops + 1] < PERIOD]
    sure = kinds[stops] == SURE_STOP
    # Where no space need follow, a quotation mark that could go either way opens the next sentence.
    ends = _skip(kinds, stops + 1, (CLOSER, QUOTE))
    ends = np.where(sure & ~_among(kinds[ends], (*_BLANK, END)), _skip(kinds, stops + 1, (CLOSER,)), ends)
    for index in np.flatnonzero(texts.array[ends] == ord("[")).tolist():
        if citations := _CITATIONS.match(texts.data, ends[index]):
            ends[index] = citations.end()
    # French and pre-tokenized text put a space before the closing mark.
    loose = _skip(kinds, ends + 1, (CLOSER, QUOTE))
    closes = (kinds[loose] == NEWLINE) | (kinds[loose] == SPACE) & (kinds[ends + 1] == CLOSER)
    ends = np.where((kinds[ends] == SPACE) & (loose > ends + 1) & closes, loose, ends)

    starts = _skip(kinds, ends, _BLANK)
    following = kinds[starts]
    glued = (following == UPPER) & (kinds[stops - 1] == LOWER)
    possible = (sure | glued | (starts > ends)) & (following != PAUSE) & (following < PERIOD)
    stops, ends, starts, sure = stops[possible], ends[possible], starts[possible], sure[possible]
    return starts[sure | _ends_sentence(texts, kinds, stops, ends, starts)]


def _ends_sentence(
    texts: JoinedTexts, kinds: np.ndarray, stops: np.ndarray, ends: np.ndarray, starts: np.ndarray
) -> np.ndarray:
    """bool: whether each stop ends a sentence. Closing marks follow it up to `ends`, then spaces up to `starts`."""
    word, size = _word(texts, kinds, stops - 8, ">u8")
    next_word, _ = _word(texts, kinds, starts, "<u8")
    last, before, following = kinds[stops - 1], kinds[stops - size - 1], kinds[starts]
    period, bare = kinds[stops] == PERIOD, ends == stops + 1
    ends_line = _skip(kinds, ends, (SPACE,)) < starts

    one_letter = (last < CASELESS) & ((size == 1) | (size == 2) & (texts.array[stops - 2] >= 0xC0))
    initial = one_letter & (before != DIGIT) & (texts.array[stops - size - 1] != ord("'"))
    dotted = (before == PERIOD) & (size > 0) & (size <= 2)
    numbered = (following == DIGIT) & _listed(word, _BEFORE_NUMBERS)
    abbreviated = initial | dotted | numbered | _listed(word, _ABBREVIATIONS)
    opens = _listed(next_word, _OPENERS) | ends_line & (following != LOWER)

    digits = (last == DIGIT) * (1 + (kinds[stops - 2] == DIGIT))
    before_digits = kinds[stops - digits - 1]
    item_number = _among(before_digits, (NEWLINE, END)) & ~ends_line
    ordinal = (digits > 0) & (item_number | (before_digits == SPACE) & _listed(next_word, _AFTER_ORDINALS))
    held = period & bare & (_listed(word, _TITLES) | ordinal) | (period & abbreviated | (starts == ends)) & ~opens

    # Some corpora are all in lower case; in the others, lower case follows an abbreviation, a quotation or a name.
    plain_stop = bare & ((last == SPACE) | period & (last == LOWER) & (size >= 4) & (before != PERIOD))
    return ~held & ((following != LOWER) | ends_line | plain_stop)


def _word(texts: JoinedTexts, kinds: np.ndarray, places: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """The letters at the low end of the 8 bytes at each place: their first 7 bytes as a number, and their count."""
    window = windows(kinds.data, dtype)[places].astype("<u8").view(np.uint8)
    others = (window > CASELESS).view("<u8") | np.uint64(1 << 56)
    mask = (others - np.uint64(1)) & ~others
    ones = np.uint64(0x0101010101010101)
    return windows(texts.data, dtype)[places] & mask, ((mask & ones) * ones >> np.uint64(56)).astype(np.int64)


def _keys(listed: str, order: Literal["big", "little"]) -> np.ndarray:
    return np.array(sorted(int.from_bytes(word.encode(), order) for word in listed.split()), np.uint64)


_TITLES, _ABBREVIATIONS, _BEFORE_NUMBERS = (_keys(group, "big") for group in (TITLES, ABBREVIATIONS, BEFORE_NUMBERS))
_OPENERS, _AFTER_ORDINALS = (_keys(group, "little") for group in (OPENERS, AFTER_ORDINALS))


def _listed(found: np.ndarray, keys: np.ndarray) -> np.ndarray:
    return keys.take(np.searchsorted(keys, found), mode="clip") == found


def _among(kinds: np.ndarray, wanted: tuple[int, ...]) -> np.ndarray:
    return np.logical_or.reduce([kinds == kind for kind in wanted])


def _skip(kinds: np.ndarray, places: np.ndarray, skipped: tuple[int, ...]) -> np.ndarray:
    """For each place, the first one from there on whose kind is not in `skipped`."""
    places = places.copy()
    moving = np.flatnonzero(_among(kinds[places], skipped))
    for _ in range(12):
        if not len(moving):
            return places
        places[moving] += 1
        moving = moving[_among(kinds[places[moving]], skipped)]
    # Stepping through long groups would take quadratic time.
    inside = _among(kinds, skipped)
    group_ends = np.flatnonzero(inside[:-1] > inside[1:]) + 1
    places[moving] = group_ends[np.searchsorted(group_ends, places[moving])]
    return places


def _classify(texts: JoinedTexts) -> np.ndarray:
    """uint8, the kind of each byte."""
    table = _kind_table()
    of_bytes = bytes(table[:128]) + bytes([CASELESS]) * 127 + bytes([END])
    kinds = np.frombuffer(bytearray(texts.data).translate(of_bytes), np.uint8)
    places, codes = texts.wide_characters
    found = table.take(codes, mode="clip")
    known = found != CASELESS
    places, codes, found = places[known], codes[known], found[known]
    kinds[places] = kinds[places + 1] = kinds[places + 1 + (codes >= 0x800)] = found
    return kinds


@cache
def _kind_table() -> np.ndarray:
    """The kind of each code point up to U+FFFF."""
    table = np.full(0x10000, CASELESS, np.uint8)
    table[:0xC0] = table[0x2000:0x2C00] = OTHER
    table[ord("0") : ord("9") + 1] = DIGIT
    # Latin, Greek, Cyrillic and Armenian: the scripts that start a sentence with a capital.
    for code in (*range(0x41, 0x7B), *range(0xC0, 0x560), *range(0x561, 0x588), *range(0x1E00, 0x2000)):
        if chr(code).islower() or chr(code).isupper():
            table[code] = LOWER if chr(code).islower() else UPPER
    kinds = {"space": SPACE, "pause": PAUSE, "closer": CLOSER, "quote": QUOTE, "stop": STOP, "sure stop": SURE_STOP}
    for name, characters in CHARACTERS.items():
        table[list(map(ord, characters))] = kinds[name]
    table[ord("\n")], table[ord(".")] = NEWLINE, PERIOD
    return table
