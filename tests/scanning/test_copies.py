import gzip
import json
import random
from collections import Counter, defaultdict
from itertools import combinations, islice

import numpy as np
import pytest

import maskloom as ml
from tests import toy
from tests.scanning.support import clusters, edited, jaccard, no_syncing, runs, scanned, words  # noqa: F401
from tests.support import BERT, real_data


def check_against_brute_force(corpus, least=0.8):
    """Returns the shares of the pairs above 0.9 and above 0.8 that were found, and how many the latter are."""
    sets, found = [set(runs(ids, 5, corpus.tokenizer.unk_id)) for ids in corpus], clusters(corpus)
    holders = defaultdict(list)
    for number, own in enumerate(sets):
        for run in own:
            holders[run].append(number)
    shared = Counter(pair for numbers in holders.values() for pair in combinations(numbers, 2))
    similar = {(a, b): count / (len(sets[a]) + len(sets[b]) - count) for (a, b), count in shared.items()}
    for number, first in enumerate(found):
        assert found[first] == first <= number
        assert first == number or not sets[number] or similar[first, number] >= least
    assert corpus.column("scan.copy").tolist() == [first != number for number, first in enumerate(found)]
    hits = [[found[a] == found[b] for (a, b), value in similar.items() if value > bound] for bound in (0.9, 0.8)]
    return np.mean(hits[0]), np.mean(hits[1]), len(hits[1])


@pytest.mark.parametrize("length", [30, 300])
def test_planted_copies_are_found_and_no_others(length):
    originals = [words(length, seed) for seed in range(200)]
    copies = [edited(ids, seed % (length // 25), seed) + ids[: seed % 7] for seed, ids in enumerate(originals)]
    above_90, above_80, count = check_against_brute_force(scanned(originals + copies, shards=3))
    assert above_90 == 1 and above_80 >= 0.97 and count > 100


@pytest.mark.interop
def test_edits_planted_in_wikipedia_are_found(tmp_path):
    with gzip.open(real_data("text/wikipedia.jsonl.gz")) as lines:
        texts = [json.loads(line)["text"] for line in islice(lines, 0, None, 6)]
    rng = random.Random(0)
    for text in rng.sample(texts, 3000):
        parts = text.split()
        for _ in range(round(len(parts) * rng.uniform(0, 0.05))):
            place = rng.randrange(len(parts))
            parts[place : place + rng.randrange(2)] = rng.choices(parts, k=rng.randrange(2))
        texts.append(" ".join(parts))
    rng.shuffle(texts)
    figures = check_against_brute_force(ml.scan(ml.build(texts, tmp_path / "c", tokenizer=BERT, workers=1)))
    print("found above 0.9 and above 0.8, and the pairs above 0.8:", *figures)
    assert figures[0] >= 0.98 and figures[1] >= 0.9 and figures[2] > 1500


def test_a_chain_of_small_edits_joins_no_strangers():
    chain = [words(400, 0)]
    for step in range(60):
        chain.append(edited(chain[-1], 3, step))
    corpus = scanned(chain)
    check_against_brute_force(corpus)
    assert 10 < len(set(clusters(corpus))) < 30


def test_shared_boilerplate_makes_no_copies_and_hides_none():
    header = words(320, -1)
    pages = [header + words(80, seed) for seed in range(1000, 1500)]
    corpus = scanned(pages + [edited(page, 2, 0) for page in pages[:100]] + pages[100:200])
    assert clusters(corpus) == [*range(500), *range(200)]


def test_a_document_too_short_for_a_run_is_a_copy_only_of_an_equal_one():
    documents = [[5], [5, 6], [5], [6, 5], [5, 6, 7, 8], [5, 6, 7, 8, 9], [5, 6, 7, 8], [5, 5], [5, 6, 7, 8, 9]]
    assert clusters(scanned(documents)) == [0, 1, 0, 3, 4, 5, 4, 7, 5]
    assert clusters(scanned([[5]])) == [0]


def test_empty_documents_are_not_stored_and_so_are_no_copies(tmp_path):
    corpus = ml.build(["", "w5", " ", "", "w6"], tmp_path / "c", tokenizer=toy.tokenizer(), workers=1)
    assert clusters(ml.scan(corpus)) == [0, 1]


def test_unknown_tokens_match_nothing():
    footer, once = words(20, 0), [*words(100, 1), toy.UNK, *words(100, 2)]
    documents = [[toy.UNK], [toy.UNK] * 50, [toy.UNK] * 80 + footer, once] * 2
    corpus = scanned(documents)
    assert clusters(corpus) == [0, 1, 2, 3, 4, 5, 6, 3]
    assert corpus.column("scan.unknown").tolist() == [1, 1, 0.8, 1 / 201] * 2
    assert not corpus.column("scan.repetition").any()


def test_a_loop_is_no_copy_of_its_one_round_nor_the_other_way():
    assert clusters(scanned([words(50, 0) * 20, words(50, 0), words(50, 0) * 2])) == [0, 1, 1]


def test_repetition_is_the_share_of_long_runs_that_came_before():
    documents = [words(12, 0), [5] * 13, [5] * 14, words(20, 1) * 5, words(40, 2) + words(30, 3) + words(40, 2)]
    documents += [words(9000, 4) * 8, [*words(20, 5), toy.UNK] * 4]
    expected = [1 - len(set(own)) / len(own) if own else 0 for own in (runs(ids, 13) for ids in documents)]
    assert scanned(documents).column("scan.repetition").tolist() == pytest.approx(expected)
    assert expected[:3] == [0, 0, 0.5]


@pytest.mark.parametrize("similarity", [0.5, 0.9, 1])
def test_another_similarity_is_kept_to_exactly(similarity):
    documents = [words(200, seed) for seed in range(60)]
    documents += [edited(ids, seed % 20, seed) for seed, ids in enumerate(documents)]
    sets = [set(runs(ids, 5)) for ids in documents]
    expected = np.array([jaccard(sets[number], sets[number + 60]) >= similarity for number in range(60)])
    corpus = scanned(documents, similarity=similarity)
    found = corpus.column("scan.copy")[60:]
    assert not found[~expected].any() and found.sum() >= max(3, expected.sum() - 1)
    assert clusters(ml.scan(corpus)) == clusters(corpus)  # it stays as it was last given


def vocabulary(folder, pieces):
    (folder / "vocab.txt").write_text("\n".join([*toy.VOCABULARY[:5], *pieces]) + "\n", "utf-8")
    return folder / "vocab.txt"


@pytest.mark.parametrize("others", [[], [f"word{number}" for number in range(5000)]], ids=["tiny", "large"])
def test_unrelated_dna_is_clean_and_a_mutated_copy_is_found(tmp_path, others):
    rng = random.Random(0)
    genes = [rng.choices("acgt", k=6000) for _ in range(6)]
    mutated = [rng.choice("acgt") if place % 500 == 0 else base for place, base in enumerate(genes[2])]
    texts = [" ".join(gene) for gene in (*genes, mutated)]
    corpus = ml.build(texts, tmp_path / "c", tokenizer=vocabulary(tmp_path, [*"acgt", *others]), workers=1)
    test = [" ".join(rng.choices("acgt", k=5000)), " ".join(genes[4][100:160]), " ".join(genes[5][:20])]
    corpus = ml.scan(corpus, against={"test": test})
    assert clusters(corpus) == [0, 1, 2, 3, 4, 5, 2]
    assert not corpus.column("scan.repetition").any()
    assert corpus.column("scan.overlap.test").tolist() == [0, 0, 0, 0, 0.01, 0, 0]


def test_chinese_needs_no_spaces(tmp_path):
    rng, characters = random.Random(0), [chr(0x4E00 + number) for number in range(300)]
    texts = ["".join(rng.choices(characters, k=200)) for _ in range(30)]
    texts.append(texts[7][:100] + characters[0] + texts[7][100:])
    corpus = ml.build(texts, tmp_path / "c", tokenizer=vocabulary(tmp_path, characters), workers=1)
    corpus = ml.scan(corpus, against=[texts[3][50:60]])
    assert clusters(corpus) == [*range(30), 7]
    assert corpus.column("scan.overlap.test").tolist() == [0, 0, 0, 0.05, *[0] * 27]
    assert set(corpus.column("scan.tokens_per_char")) == {1}


def test_ids_of_four_bytes_are_told_apart(tmp_path):
    tokenizer = ml.Tokenizer(vocabulary(tmp_path, [f"w{number}" for number in range(66_000)]))
    low = words(50, 0)
    corpus = toy.corpus([[low], [[id + 65_536 for id in low]], [low]], with_tokenizer=tokenizer)
    assert clusters(ml.scan(corpus)) == [0, 1, 0]
