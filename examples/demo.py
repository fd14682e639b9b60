"""Build a corpus from the prose that ships inside Python, show masked rows, and time the loader."""

import tempfile
from pydoc_data.topics import topics

import maskloom as ml
from maskloom.cli.recipe_commands import print_rows, print_speed

with tempfile.TemporaryDirectory() as folder:
    documents = ({"id": name, "text": text} for name, text in topics.items())
    corpus = ml.build(documents, f"{folder}/python.corpus", tokenizer="google-bert/bert-base-uncased", id_field="id")
    print(f"{len(corpus):,} documents, {corpus.num_tokens:,} tokens\n")

    print_rows(ml.Loader(corpus, seq_len=96, objective=ml.MLM(unit="word")), range(3))
    print()
    print_speed(ml.Loader(corpus, seq_len=512, batch_size=64, last="wrap"), seconds=2)
