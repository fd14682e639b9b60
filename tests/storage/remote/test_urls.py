import pytest

from maskloom.storage.remote.urls import public_name

LOGINS = ["SECRET", "u:SECRET", "SECRET:", "u:SECRET%2F%40", "a.b:12/SECRET", "u:1?SECRET", "SECRET/SECRET:x"]
LOGINS += [f"u:SECRET{mark}SECRET" for mark in ("@", "/", "?", "#", ":", "::", "@x/", "/@")]


@pytest.mark.parametrize("outer", ["", "zip://*.txt::", "simplecache::"])
@pytest.mark.parametrize("scheme", ["https://", "HTTP://", "ftp://", "https:/"])
def test_no_form_of_login_or_query_is_in_a_name(outer, scheme):
    for login in ("", *(f"{login}@" for login in LOGINS if not (scheme == "ftp://" and login.startswith("SECRET/")))):
        for query in ("", "?sig=SECRET", "?who=a@SECRET" + "&next=x::https://SECRET" * (scheme != "ftp://")):
            url = f"{outer}{scheme}{login}example.org/a.zip{query}"
            assert public_name(url) == f"{outer}{scheme}example.org/a.zip", url


@pytest.mark.parametrize(
    "name",
    [
        "hf://datasets/a/b@main/c.parquet",
        "s3://bucket/part-?.jsonl",
        "https://example.org/@scope/a@1.0/b.txt",
        "http://127.0.0.1:80/a@1/b.txt",
        "http://[::1]:80/a.txt",
        "zip://a.txt::b.zip",
        "a@b/c?d=e.txt",
    ],
)
def test_a_name_without_credentials_stays_as_it_is(name):
    assert public_name(name) == name
