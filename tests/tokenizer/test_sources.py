import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import maskloom as ml
from tests.support import BERT, MBERT
from tests.tokenizer.support import definition, load

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "\u2028", "\x85", "one", "two", "##s"]


def vocab_file(folder, words=WORDS, newline="\n", encoding="utf-8", **config):
    (folder / "vocab.txt").write_bytes((newline.join(words) + newline).encode(encoding))
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / "vocab.txt"


@pytest.mark.parametrize("name", [BERT, MBERT])
def test_a_vocab_file_is_the_same_tokenizer_as_on_the_hub_casing_included(name, tmp_path):
    assert ml.Tokenizer(vocab_file(tmp_path, load(name).pieces(range(load(name).vocab_size)))) == load(name)


def test_a_file_and_its_folder_are_the_same_tokenizer_as_on_the_hub(tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(json.loads(definition(BERT)), indent=2), "utf-8-sig")
    (tmp_path / "config.json").write_text("// another program's")
    assert ml.Tokenizer(tmp_path) == ml.Tokenizer(str(tmp_path / "tokenizer.json")) == load(BERT)


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r", "utf-16")])
def test_only_line_ends_end_a_vocabularys_lines(newline, encoding, tmp_path):
    tokenizer = ml.Tokenizer(vocab_file(tmp_path, WORDS, newline, encoding))
    assert (tokenizer.pad_id, tokenizer.encode("One twos").tolist()) == (0, [7, 8, 9])


def test_repeated_and_blank_lines_shift_no_id(tmp_path, capfd):
    tokenizer = ml.Tokenizer(vocab_file(tmp_path, [*WORDS, "", "one", "three"]))
    assert tokenizer.encode("one three").tolist() == [11, 12]
    assert tokenizer.replacement_ids.tolist() == [5, 6, 8, 9, 11, 12]
    assert capfd.readouterr().out == ""


def test_swapping_two_lines_makes_another_tokenizer(tmp_path):
    first = ml.Tokenizer(vocab_file(tmp_path))
    assert ml.Tokenizer(vocab_file(tmp_path, [*WORDS[:7], "two", "one", "##s"])).digest != first.digest


def test_the_files_beside_a_vocabulary_set_casing_roles_and_added_tokens(tmp_path):
    vocab_file(tmp_path, do_lower_case=False, mask_token={"content": "two"})
    (tmp_path / "added_tokens.json").write_text('{"a.b": 10}')
    (tmp_path / "config.json").write_text('{"eos_token_id": 7}')
    tokenizer = ml.Tokenizer(tmp_path)
    assert tokenizer.encode("One one a.b").tolist() == [1, 7, 10]
    assert (tokenizer.mask_id, tokenizer.eos_id) == (8, None)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "neither tokenizer.json nor vocab.txt"),
        ({"tokenizer.json": b'{"version": "1.0", "model": {'}, "not a tokenizer.json"),
        ({"tokenizer.json": b'{"version": "2.0"}'}, "format of tokenizers 1.0"),
        ({"vocab.txt": b""}, r"no line reads \[UNK\]"),
        ({"vocab.txt": b"[UNK]\ncaf\xe9\n"}, "vocab.txt:2: not UTF-8"),
        ({"vocab.txt": b"[UNK]", "tokenizer_config.json": b"{"}, "tokenizer_config.json: not valid JSON"),
        ({"vocab.txt": b"[UNK]", "tokenizer_config.json": b'{"tokenizer_class": "TapasTokenizer"}'}, "TapasTokenizer"),
    ],
)
def test_an_unusable_folder_is_explained(files, message, tmp_path):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ml.InputError, match=message):
        ml.Tokenizer(tmp_path)


@pytest.mark.parametrize("source", ["", "missing/vocab.txt", "./missing", None, 5])
def test_what_is_no_tokenizer_is_refused_with_what_would_be(source):
    with pytest.raises(ml.Error, match="a hub name, a folder"):
        ml.Tokenizer(source)


def test_a_hub_failure_is_not_taken_for_a_missing_file_and_a_missing_file_is_asked_for_once(tmp_path):
    statuses, asked = [403], []

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_response(statuses[0])
            self.end_headers()

        do_GET = do_HEAD

    repository = tmp_path / "hub" / "models--a--b"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot / "tokenizer.json").write_text(definition("llama 2"), "utf-8")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)

    def run():
        places = {"HF_HOME": tmp_path, "HF_HUB_CACHE": tmp_path / "hub", "MASKLOOM_CACHE": tmp_path / "own"}
        online = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0", "no_proxy": "*"}
        command = [sys.executable, "-c", "import maskloom as ml; print(ml.Tokenizer('a/b').eos_id)"]
        environment = os.environ | online | {key: str(place) for key, place in places.items()}
        return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=60)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert "tokenizer_config.json could not be fetched" in run().stderr
            statuses[0] = 404
            assert run().stdout == "2\n"
            asked.clear()
            assert (run().stdout, asked) == ("2\n", [])
        finally:
            server.shutdown()
