"""Headers, outages and rate limits, with the real clients of the web, S3 and the Hub against servers on 127.0.0.1."""

import os
import socket
import time
import traceback
from collections import Counter
from email.utils import formatdate

import fsspec
import numpy as np
import pytest
import s3fs
from huggingface_hub import constants
from huggingface_hub.utils import _http

import maskloom as ml
from maskloom.storage.remote import retries
from maskloom.tokenizer.hub import HubRepository
from tests import toy
from tests.array_corpora import write_corpus
from tests.servers import DROP, FolderServer, s3_environment
from tests.support import move_cache

TEXTS = [f"w{number} w7" for number in range(5, 11)]
OUTAGES = {
    "dropped": (DROP, 0),
    "502": ((502, {}, "<html>Bad gateway</html>"), 0),
    "SlowDown": ((503, {}, "<Error><Code>SlowDown</Code><Message>Wait</Message></Error>"), 0),
    "Retry-After": ((429, {"Retry-After": "200"}), 200),
    "RateLimit": ((429, {"RateLimit": '"api";r=7;t=290, "resolvers";r=0;t=250'}), 250),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    tokens = np.random.default_rng(0).integers(5, 255, 2_000_000)
    shard = tokens, np.arange(0, len(tokens) + 1, 500), np.arange(len(tokens) // 500 + 1)
    write_corpus(folder / "bucket/c", toy.tokenizer(), [shard])
    for number, text in enumerate(TEXTS):
        (folder / f"bucket/texts/{number // 2}").mkdir(parents=True, exist_ok=True)
        (folder / f"bucket/texts/{number // 2}/{number}.txt").write_text(text)
    return folder


@pytest.fixture(autouse=True)
def waits(monkeypatch, tmp_path):
    """Our waits, which are not slept. The libraries' own retries are off, as if they had run out."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for kind in ("remote", "uploads"):
        (tmp_path / kind).mkdir()
        move_cache(monkeypatch, kind, tmp_path / kind)
    monkeypatch.setattr(retries, "sleep", (waits := []).append)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    for name in ("http_backoff", "_http_backoff_base"):
        monkeypatch.setitem(getattr(_http, name).__kwdefaults__, "max_retries", 0)
    return waits


@pytest.fixture
def server(served, monkeypatch):
    with FolderServer(served) as server:
        point_at(server.url, monkeypatch)
        yield server


def point_at(endpoint, monkeypatch):
    for name, value in s3_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": endpoint, "token": "SECRET"})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    for protocol in ("s3", "hf"):
        fsspec.get_filesystem_class(protocol).clear_instance_cache()


def bucket(kind, endpoint):
    return {"web": f"{endpoint}/bucket", "s3": "s3://bucket", "hub": "hf://datasets/u/d/bucket"}[kind]


def fail_at_first(server, answer, times=2):
    """Each different request gets `answer` so many times, and then the right one."""
    counts = Counter()

    def instead(request):
        counts[key := (request.command, request.path, request.headers["Range"])] += 1
        return answer if counts[key] <= times else None

    server.instead = instead


def build(inputs, output, **options):
    return ml.build(inputs, output, tokenizer=toy.tokenizer(), workers=1, progress=False, **options)


def sent_headers(server, *names):
    return {tuple(headers[name] for name in names) for _, _, headers in server.requests}


def test_headers_go_to_their_origin_and_to_no_other(served, server):
    headers = {"PRIVATE-TOKEN": "SECRET\n", "cookie": "a=SECRET", "Authorization": "Bearer SECRET"}
    with FolderServer(served) as other:
        server.instead = lambda request: (
            (302, {"Location": other.url + request.path.removeprefix("/moved")})
            if request.path.startswith("/moved")
            else (307, {"Location": f"/moved{request.path}"})
        )
        corpus = ml.open(f"{server.url}/bucket/c", storage_options={"headers": headers})
        assert corpus[3000].tolist() == ml.open(served / "bucket/c")[3000].tolist()
        assert sent_headers(server, *headers) == {("SECRET", "a=SECRET", "Bearer SECRET")}
        assert sent_headers(other, *headers) == {(None, None, None)}
        assert all(asked["Range"] for _, _, asked in other.requests)

        other.instead = lambda request: None if request.headers["PRIVATE-TOKEN"] else (401,)
        with pytest.raises(ml.InputError, match=r"gets none of your headers.*give its URL"):
            ml.open(f"{server.url}/bucket/c", storage_options={"headers": headers})
        assert len(ml.open(f"{other.url}/bucket/c", storage_options={"headers": headers})) == 4000


def test_a_users_cookie_is_sent_beside_the_servers(server):
    server.instead = lambda request: (
        None if request.headers["Cookie"] == "a=1; b=2" else (302, {"Location": request.path, "Set-Cookie": "b=2"})
    )
    url = server.url.replace("127.0.0.1", "localhost")  # cookies from a numeric address are not kept
    assert len(ml.open(f"{url}/bucket/c", storage_options={"headers": {"Cookie": "a=1"}})) == 4000


@pytest.mark.parametrize("login", ["", "user:password@"])
def test_a_header_outranks_netrc_and_the_urls_login(login, server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login u password p\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    url = server.url.replace("//", f"//{login}") + "/bucket/c"
    ml.open(url, storage_options={"headers": {"authorization": "Bearer a"}})
    assert sent_headers(server, "Authorization") == {("Bearer a",)}
    server.requests.clear()
    ml.open(url, storage_options={"headers": {"Other": 1}})
    assert sent_headers(server, "Authorization", "Other") == {
        ("Basic dXNlcjpwYXNzd29yZA==" if login else "Basic dTpw", "1")
    }


@pytest.mark.parametrize("headers", [{"A": None}, {"A": "SECRET\nB: c"}, "A: SECRET"])
def test_what_is_no_header_is_refused_unquoted(headers, server):
    with pytest.raises(ml.OptionError, match="one line of text") as refusal:
        ml.open(f"{server.url}/bucket/c", storage_options={"headers": headers})
    assert "SECRET" not in str(refusal.value)


@pytest.mark.parametrize("outage", OUTAGES)
@pytest.mark.parametrize("kind", ["web", "s3", "hub"])
def test_a_corpus_opens_and_reads_through_outages(kind, outage, served, server, waits):
    answer, asked = OUTAGES[outage]
    fail_at_first(server, answer, times=3 if answer == DROP else 1)
    assert ml.open(f"{bucket(kind, server.url)}/c")[3000].tolist() == ml.open(served / "bucket/c")[3000].tolist()
    assert waits and (not asked or set(waits) == {asked})


@pytest.mark.parametrize("outage", ["502", "RateLimit"])
def test_a_tokenizers_file_comes_from_the_hub_through_outages(outage, server, waits, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    answers = iter([OUTAGES[outage][0]] * 4)
    server.instead = lambda request: next(answers, (200, {"X-Repo-Commit": "0" * 40}, "{}"))
    assert HubRepository("a/b").find("tokenizer.json").read_text() == "{}"
    assert waits


def test_s3_may_give_its_wait_as_a_date(server, waits):
    fail_at_first(server, (503, {"Retry-After": formatdate(time.time() + 100, usegmt=True)}), times=1)
    ml.open("s3://bucket/c")
    assert 80 < min(waits) <= max(waits) <= 100


@pytest.mark.parametrize(
    ("pattern", "outage"), [("", "dropped"), ("/*/*.txt", "502"), ("/[0-2]*/?.txt", "SlowDown"), ("/**/*.txt", "502")]
)
@pytest.mark.parametrize("kind", ["s3", "hub"])
def test_an_outage_costs_a_build_none_of_its_inputs(kind, pattern, outage, server, tmp_path):
    fail_at_first(server, OUTAGES[outage][0])
    corpus = build(f"{bucket(kind, server.url)}/texts{pattern}", tmp_path / "c")
    assert [corpus.text(number) for number in range(len(corpus))] == TEXTS


def test_an_upload_goes_on_through_outages(server, served):
    fail_at_first(server, DROP, times=1)
    build(TEXTS[:2], "s3://bucket/built")
    fail_at_first(server, OUTAGES["502"][0])
    build(TEXTS, "s3://bucket/built", overwrite=True)
    corpus = ml.open(served / "bucket/built")
    assert [corpus.text(number) for number in range(len(corpus))] == TEXTS
    assert len(list((served / "bucket/built").glob("shards/*/tokens.npy"))) == 1


@pytest.mark.parametrize("kind", ["web", "s3", "hub"])
@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_a_refusal_is_not_waited_out_and_shows_no_secret(kind, status, server, waits, tmp_path):
    corpus = ml.open(f"{bucket(kind, server.url)}/c")
    server.instead = lambda request: (
        (status,) if "signed" in request.path or kind == "s3" else (302, {"Location": "/signed?key=SECRET"})
    )
    for call in (lambda: corpus[3000], lambda: build(f"{bucket(kind, server.url)}/texts/0/0.txt", tmp_path / "c")):
        with pytest.raises(ml.Error) as refusal:
            call()
        assert "SECRET" not in "".join(traceback.format_exception(refusal.value)[-1:])
        assert "key=" not in "".join(traceback.format_exception(refusal.value))
    assert not waits


def test_an_error_that_quotes_an_option_is_not_shown(server):
    options = {"endpoint_url": server.url.replace("//", "//user:SECRET@").replace("127.0.0.1", "bad_host ")}
    with pytest.raises(ml.InputError, match="ValueError") as refusal:
        ml.open("s3://bucket/c", storage_options=options)
    assert "SECRET" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize("kind", ["web", "s3", "hub"])
def test_an_address_that_never_answered_gets_little_patience(kind, monkeypatch, waits, tmp_path):
    def not_found(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(endpoint := f"http://127.0.0.1:{closed.getsockname()[1]}", monkeypatch)
        for call in (ml.open, lambda url: build(url, tmp_path / "c")):
            with pytest.raises(ml.InputError, match=r"Connection refused, after trying for 3\d s"):
                call(f"{bucket(kind, endpoint)}/c")
        waits.clear()
        monkeypatch.setattr(socket, "getaddrinfo", not_found)
        point_at(endpoint := endpoint.replace("127.0.0.1", "localhost"), monkeypatch)
        with pytest.raises(ml.InputError, match="it was not found"):
            ml.open(f"{bucket(kind, endpoint)}/c")
        assert not waits


@pytest.mark.parametrize("kind", ["web", "s3", "hub"])
def test_https_to_a_server_without_it_is_not_taken_for_an_outage(kind, server, monkeypatch, waits):
    monkeypatch.setattr(server, "finish_request", lambda connection, _: connection.sendall(b"HTTP/1.1 400 No\r\n\r\n"))
    point_at(endpoint := server.url.replace("http", "https"), monkeypatch)
    with pytest.raises(ml.InputError, match="TLS fails"):
        ml.open(f"{bucket(kind, endpoint)}/c")
    assert sum(waits) <= 30.01


@pytest.mark.parametrize("kind", ["web", "s3", "hub"])
def test_an_address_that_has_answered_gets_fifteen_minutes(kind, served, monkeypatch):
    with FolderServer(served) as server:
        point_at(server.url, monkeypatch)
        corpus = ml.open(f"{bucket(kind, server.url)}/c")
        server.instead = lambda request: DROP
    with pytest.raises(ml.DataError, match=r"Connection refused, after trying for 90\d s"):
        corpus[3000]


def test_the_hub_is_asked_for_the_ranges_alone_and_its_token_goes_no_further(served, server):
    corpus, local = ml.open("hf://datasets/u/d/bucket/c"), ml.open(served / "bucket/c")
    server.requests.clear()
    with FolderServer(served) as other:
        server.instead = lambda request: (302, {"Location": other.url + request.path})
        assert corpus[3000].tolist() == local[3000].tolist()
    assert sum(end - start for name, start, end in other.sent if "tokens" in name) == 65536
    assert not [path for _, path, _ in server.requests if path.startswith("/api/")]
    assert sent_headers(server, "Authorization") == {("Bearer SECRET",)}
    assert sent_headers(other, "Authorization") == {(None,)}
