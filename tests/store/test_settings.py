import pytest

from kvtide.errors import InputError
from kvtide_service.settings.config import Settings


def store_of(url, **flags):
    return Settings.load({"model": "m", "store": url, **flags}).store


@pytest.mark.parametrize("url", ["s3://bucket", "s3://a.b-c/kv/x=1/", "gs://b/p", "az://c/p", "file:///mnt/a%20b/é@1"])
def test_a_url_is_taken_as_it_is_without_the_space_around_it(url):
    assert store_of(f" {url}\n") == url


def test_an_empty_url_means_no_store():
    assert store_of("") is None


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("s3://key:hunter2@bucket/p", "no credentials"),
        ("s3://key:hunter2/x+y@bucket", "no credentials"),
        ("az://container/p?sig=hunter2", "no credentials"),
        ("https://hunter2.example/bucket", "should be s3://"),
        ("file://hunter2/relative", "should be s3://"),
        ("s3://bucket/hunter2/../x", "should be s3://"),
        ("/mnt/hunter2", "should be s3://"),
        (["s3://key:hunter2@bucket"], "no credentials"),
    ],
)
def test_a_url_that_cannot_be_used_is_refused_and_not_quoted(url, cause):
    with pytest.raises(InputError, match=cause) as raised:
        store_of(url)
    assert "hunter2" not in str(raised.value)


def test_a_store_needs_a_host_tier():
    with pytest.raises(InputError, match="Raise --host-size"):
        store_of("s3://bucket", host_size=0)
