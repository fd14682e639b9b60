"""Slow twins of the kernels, in plain Python over lists. They share no code with the package."""

from tests.toy import MASK, PIECES, WORDS

BITS = 2**64 - 1


def draw(key, counter):
    bits = (key + (counter + 1) * 0x9E3779B97F4A7C15) & BITS
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & BITS
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & BITS
    return bits ^ bits >> 31


def permute(key, value, size):
    bits = max(6, (size - 1).bit_length())
    low_size, high_size = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    while True:
        high, low = divmod(value, low_size)
        for turn in (0, 2, 4):
            low ^= draw(key, high * 6 + turn) % low_size
            high ^= draw(key, low * 6 + turn + 1) % high_size
        value = high * low_size + low
        if value < size:
            return value


def flat(document):
    return [id for sentence in document for id in sentence]


def chunks(tokens, limit, drop_tail):
    cuts = [tokens[start : start + limit] for start in range(0, len(tokens), limit)]
    return [cut for cut in cuts if len(cut) == limit or not drop_tail]


def joined(documents, separator):
    tokens = []
    for document in filter(flat, documents):
        tokens += [separator] * bool(tokens) + flat(document)
    return tokens


def whole_sentences(document, limit):
    cuts, current = [], []
    for sentence in document:
        if current and len(current) + len(sentence) > limit:
            cuts.append(current)
            current = []
        current = current + sentence
        while len(current) > limit:
            end = max(
                (place for place in range(1, limit + 1) if current[place] not in PIECES or current[place - 1] < 5),
                default=limit,
            )
            cuts.append(current[:end])
            current = current[end:]
    return [*cuts, current] if current else cuts


def best_fit(sizes, width, max_per_row):
    """The fill of each row. Among equally full rows, the one that changed last is taken."""
    rows = []
    for size in sorted(sizes, reverse=True):
        fits = [index for index, row in enumerate(rows) if sum(row) + size <= width and len(row) < max_per_row]
        best = max(fits, key=lambda index: (sum(rows[index]), index), default=None)
        rows.append([*([] if best is None else rows.pop(best)), size])
    return sorted(rows)


def words(tokens):
    """The places of each word."""
    found = []
    for place, token in enumerate(tokens):
        if token in PIECES and found and found[-1][-1] == place - 1 and len(found[-1]) < 16:
            found[-1].append(place)
        elif token >= WORDS[0]:
            found.append([place])
    return found


def budget(tokens, rate):
    ordinary = sum(token >= WORDS[0] for token in tokens)
    return min(ordinary, max(1, round(rate * ordinary)))


def shuffled(items, key):
    items = list(items)
    for turn in range(len(items)):
        bits = draw(key, turn)
        other = turn + ((bits >> 32) * (len(items) - turn) >> 32)
        items[turn], items[other] = items[other], items[turn]
        yield items[turn]


def mask_tokens(tokens, row_key, rate):
    """The row as the model sees it, where half of the targets are masked and the rest kept; and the targets."""
    order = [place for place in shuffled(range(len(tokens)), draw(row_key, 0)) if tokens[place] >= WORDS[0]]
    chosen = order[: budget(tokens, rate)]
    masked = {place for place in chosen if draw(draw(draw(row_key, 0), -1), place) % 2**32 < 2**31}
    return [MASK if place in masked else token for place, token in enumerate(tokens)], sorted(chosen)


def mask_words(tokens, row_key, rate):
    specials = [[place] for place, token in enumerate(tokens) if token < WORDS[0]]
    order = [word for word in shuffled(sorted(words(tokens) + specials), draw(row_key, 0)) if word not in specials]
    targets = []
    for word in order:
        if len(targets) + len(word) <= budget(tokens, rate):
            targets += word
    return sorted(targets or min(order, key=len, default=[]))


def weighted_draws(weights, count, rng):
    """`count` different keys, each drawn in proportion to its weight among those that are left."""
    left, drawn = dict(weights), []
    for _ in range(count):
        drawn.append(rng.choices(list(left), list(left.values()))[0])
        del left[drawn[-1]]
    return drawn
