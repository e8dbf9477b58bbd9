import pytest

from manifold import InvalidInput, NotFound, Unauthorized, Unavailable
from manifold.buckets import Bucket


def test_an_object_is_written_once_and_listed_under_its_prefix(bucket):
    ours, neighbour = Bucket(f"{bucket}/"), Bucket(f"{bucket}2")
    assert ours.create("a/é +1", b"first") and neighbour.create("a/other", b"x")
    assert ours.create("a/é +1", b"first") and not ours.create("a/é +1", b"second")
    assert (ours.get("a/é +1"), ours.get("a/é +1", range(1, 3))) == (b"first", b"ir")
    assert [(each.key, each.size) for each in ours.list()] == [("a/é +1", 5)]
    with pytest.raises(NotFound):
        ours.get("a/other")


def test_a_listing_follows_its_pages(bucket):
    ours = Bucket(bucket)
    ours._client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    for key in "abcde":
        ours.create(key, b"x")
    assert [each.key for each in ours.list(after="a")] == list("bcde")


@pytest.mark.parametrize("fault", [429, 500, 503, "lose", "cut"])
def test_a_passing_fault_is_retried(bucket, faulty, fault):
    faults = iter([fault, fault, None] * 3)
    faulty.fault = lambda method, path: next(faults)
    ours = Bucket(bucket)
    assert ours.create("key", b"content") and ours.get("key") == b"content"
    assert len(faulty.seen) > 2


def test_a_lasting_fault_is_named(bucket, faulty, monkeypatch):
    for status, error, tries in [(503, Unavailable, 5), (401, Unauthorized, 1)]:
        faulty.seen, faulty.fault = [], lambda method, path, status=status: status
        with pytest.raises(error, match=f"{status} .* for {bucket}/key"):
            Bucket(bucket).get("key")
        assert len(faulty.seen) == tries
    faulty.fault = lambda method, path: None
    with pytest.raises(InvalidInput, match="Create the bucket"):
        list(Bucket("s3://no-such-bucket").list())
    with pytest.raises(InvalidInput, match="s3://bucket/prefix"):
        Bucket("bucket/prefix")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(Unauthorized, match="no keys"):
        Bucket(bucket).get("key")


def test_r2_gets_its_own_region_whatever_is_set(s3):
    r2 = Bucket("s3://bucket", "https://account.eu.r2.cloudflarestorage.com")  # Nothing is sent.
    assert r2._client.meta.region_name == "auto"
