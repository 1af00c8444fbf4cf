from pyarrow import fs

from crossfuse.pipeline.storage.stores import s3_settings


def test_a_bucket_s_own_region_wins_unless_it_can_t_be_found(monkeypatch):
    def region_of(bucket):
        if bucket == "in-china":
            raise OSError("Bucket 'in-china' not found")
        return "eu-west-1"

    # Only AWS itself can answer this.
    monkeypatch.setattr(fs, "resolve_s3_region", region_of)
    monkeypatch.setenv("AWS_REGION", "cn-north-1")
    for name in ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"):
        monkeypatch.delenv(name, raising=False)
    assert s3_settings("in-ireland") == ("eu-west-1", None)
    assert s3_settings("in-china") == ("cn-north-1", None)
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    assert s3_settings("in-ireland") == ("cn-north-1", "http://127.0.0.1:9")
