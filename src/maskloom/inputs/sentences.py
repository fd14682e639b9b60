"""Where sentences, paragraphs and lines start, found for a whole batch of texts at once.

The rules need no language setting, and look only at the words on either side of a stop.
"""

from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numba import int64

from maskloom.inputs.joined_texts import JoinedTexts
from maskloom.kernels.jit import inline, kernel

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
_BLANKS, _CLOSING = 1 << SPACE | 1 << NEWLINE, 1 << CLOSER | 1 << QUOTE
"""Sets of kinds have a bit for each."""
_OPEN_BRACKET, _CLOSE_BRACKET, _APOSTROPHE, _UNDERSCORE, _ASCII_SPACE = b"[]'_ "
_NOWHERE = -1


def _keys(listed: str, order: Literal["big", "little"]) -> np.ndarray:
    return np.array(sorted(int.from_bytes(word.encode(), order) for word in listed.split()), np.int64)


class _WordLists(NamedTuple):
    """As numbers, ascending. A word's byte that is nearest to the stop is its lowest."""

    titles: np.ndarray
    abbreviations: np.ndarray
    before_numbers: np.ndarray
    openers: np.ndarray
    after_ordinals: np.ndarray


_LISTS = _WordLists(
    *(_keys(words, "big") for words in (TITLES, ABBREVIATIONS, BEFORE_NUMBERS)),
    *(_keys(words, "little") for words in (OPENERS, AFTER_ORDINALS)),
)


def find_starts(texts: JoinedTexts, split: str) -> np.ndarray:
    """Where each sentence, paragraph or line has its first visible byte in `texts.data`, ascending.

    The first one of each text is left out.
    """
    if split == "none":
        return np.empty(0, np.int64)
    kinds = _classify(texts)
    breaks = np.flatnonzero(kinds >= NEWLINE if split == "sentence" else kinds == NEWLINE)
    starts = np.empty(len(breaks), np.int64)
    starts = starts[: _after_breaks(texts.array, kinds, breaks, 1 if split == "line" else 2, _LISTS, starts)]
    starts.sort(kind="stable")
    return starts[np.diff(starts, prepend=0) > 0]


@kernel
def _after_breaks(
    data: np.ndarray, kinds: np.ndarray, breaks: np.ndarray, newlines: int, lists: _WordLists, starts: np.ndarray
) -> int:
    """Fills `starts`, and returns their number. So many `newlines` with only space between them make one."""
    count, blank_end, seen, follows_text = 0, 0, 0, False
    for place in breaks:
        start = _NOWHERE
        if kinds[place] == NEWLINE:
            if place >= blank_end:
                blank_end, seen = _skip(kinds, place, _BLANKS, 1), 0
                follows_text = kinds[_skip(kinds, place, _BLANKS, -1)] != END
            seen += 1
            if seen == newlines and follows_text:
                start = blank_end
        elif kinds[place + 1] < PERIOD:
            start = _after_stop(data, kinds, place, lists)
        if start != _NOWHERE and kinds[start] != END:
            starts[count] = start
            count += 1
    return count


@inline
def _skip(kinds: np.ndarray, place: int, skipped: int, step: int) -> int:
    """The first place from here on whose kind is not in the set."""
    while skipped >> kinds[place] & 1:
        place += step
    return place


@inline
def _after_citations(data: np.ndarray, kinds: np.ndarray, place: int) -> int:
    """Past up to eight such as [1] or [note 2]."""
    for _ in range(8):
        if data[place] != _OPEN_BRACKET:
            break
        end = place + 1
        while data[end] == _UNDERSCORE or data[end] == _ASCII_SPACE or (data[end] < 0x80 and kinds[end] <= DIGIT):
            end += 1
        if data[end] != _CLOSE_BRACKET or not 1 <= end - place - 1 <= 16:
            break
        place = end + 1
    return place


@inline
def _after_stop(data: np.ndarray, kinds: np.ndarray, stop: int, lists: _WordLists) -> int:
    """Where the next sentence starts, if this stop ends one."""
    is_sure, end = kinds[stop] == SURE_STOP, _skip(kinds, stop + 1, _CLOSING, 1)
    # Where no space need follow, a quotation mark that could go either way opens the next sentence.
    if is_sure and not (_BLANKS | 1 << END) >> kinds[end] & 1:
        end = _skip(kinds, stop + 1, 1 << CLOSER, 1)
    end = _after_citations(data, kinds, end)
    if kinds[end] == SPACE:  # French and pre-tokenized text put a space before the closing mark
        loose = _skip(kinds, end + 1, _CLOSING, 1)
        if loose > end + 1 and (kinds[loose] == NEWLINE or (kinds[loose] == SPACE and kinds[end + 1] == CLOSER)):
            end = loose
    start = _skip(kinds, end, _BLANKS, 1)
    if kinds[start] == PAUSE or kinds[start] >= PERIOD:
        return _NOWHERE
    is_glued = kinds[start] == UPPER and kinds[stop - 1] == LOWER
    if is_sure or ((is_glued or start > end) and _ends_sentence(data, kinds, stop, end, start, lists)):
        return start
    return _NOWHERE


@inline
def _ends_sentence(data: np.ndarray, kinds: np.ndarray, stop: int, end: int, start: int, lists: _WordLists) -> bool:
    """Closing marks follow the stop up to `end`, and then spaces up to `start`."""
    word, size = _word(data, kinds, stop - 1, -1)
    last, before, following = kinds[stop - 1], kinds[stop - size - 1], kinds[start]
    is_period, is_bare = kinds[stop] == PERIOD, end == stop + 1
    ends_line = _skip(kinds, end, 1 << SPACE, 1) < start

    is_title = _is_listed(word, lists.titles)
    if is_period and is_bare and (is_title or _is_ordinal(data, kinds, stop, start, ends_line, lists)):
        return False
    is_letter = last < CASELESS and (size == 1 or (size == 2 and data[stop - 2] >= 0xC0))
    is_initial = is_letter and before != DIGIT and data[stop - size - 1] != _APOSTROPHE
    is_dotted = before == PERIOD and 0 < size <= 2
    is_numbered = following == DIGIT and _is_listed(word, lists.before_numbers)
    is_abbreviated = is_period and (is_initial or is_dotted or is_numbered or _is_listed(word, lists.abbreviations))
    if is_abbreviated or start == end:
        opens = (ends_line and following != LOWER) or _is_listed(_word(data, kinds, start, 1)[0], lists.openers)
        if not opens:
            return False
    # Some corpora are all in lower case; in the others, lower case follows an abbreviation, a quotation or a name.
    is_plain = is_bare and (last == SPACE or (is_period and last == LOWER and size >= 4 and before != PERIOD))
    return following != LOWER or ends_line or is_plain


@inline
def _is_ordinal(data: np.ndarray, kinds: np.ndarray, stop: int, start: int, ends_line: bool, lists: _WordLists) -> bool:
    """Whether one or two digits before a period number an item or a day."""
    if kinds[stop - 1] != DIGIT:
        return False
    before = kinds[stop - 3] if kinds[stop - 2] == DIGIT else kinds[stop - 2]
    if before == SPACE:
        return _is_listed(_word(data, kinds, start, 1)[0], lists.after_ordinals)
    return (1 << NEWLINE | 1 << END) >> before & 1 != 0 and not ends_line


@inline
def _word(data: np.ndarray, kinds: np.ndarray, place: int, step: int) -> tuple[int, int]:
    """The letters from this place on, in either direction: their first 7 bytes as a number, and the count of those."""
    word, size = 0, 0
    while size < 7 and kinds[place + size * step] <= CASELESS:
        word |= int64(data[place + size * step]) << 8 * size
        size += 1
    return word, size


@inline
def _is_listed(word: int, keys: np.ndarray) -> bool:
    low, count = 0, len(keys)
    while count > 1:  # a search without branches, which could not be foreseen
        low += (count >> 1) * (keys[low + (count >> 1)] <= word)
        count -= count >> 1
    return keys[low] == word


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
