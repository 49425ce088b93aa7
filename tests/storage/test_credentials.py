from urllib.parse import parse_qs, urlsplit

import pytest

import pipeline
from pipeline.storage import files
from pipeline.storage.credentials import check_no_credentials

KEY_ID = "AKIAEXAMPLEKEYID"
SECRETS = ["hunter2", "wJalr/K7MDENG/bPxRf+iCY", "/hunter2", "hunter2/", "1234/hunter2", "hun@ter/2x", "hun?ter#2x"]


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_user_info_is_redacted_and_refused(scheme, secret):
    uri = f"{scheme}://{KEY_ID}:{secret}@bucket/out"
    assert files.redact_credentials(f"Cannot read '{uri}' now") == f"Cannot read '{scheme}://bucket/out' now"
    with pytest.raises(pipeline.InputError, match=f"URI {scheme}://bucket/out holds credentials"):
        check_no_credentials(uri)


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("s3://b/out?region=x&secret_key=a/b&access_key=c", "s3://b/out?region=x"),
        ("s3://b/out?X-Amz-Signature=abc", "s3://b/out"),
        ("s3://b/out?endpoint_override=user:a/b@host:9000", "s3://b/out?endpoint_override=host:9000"),
        ("s3://b/out?endpoint_override=http://user:a/b@host", "s3://b/out?endpoint_override=http://host"),
        ("https://user:a/b@host/path", "https://host/path"),
        ("gs://anonymous:a/b@bucket", "gs://bucket"),
        ("s3://KEYID@bucket", "s3://bucket"),
    ],
)
def test_other_credentials_are_redacted_and_refused(uri, expected):
    assert files.redact_credentials(uri) == expected
    with pytest.raises(pipeline.InputError, match="holds credentials"):
        check_no_credentials(uri)


@pytest.mark.parametrize(
    "uri",
    [
        "gs://anonymous@bucket/a@b?endpoint_override=127.0.0.1:9000",
        "s3://bucket/@channel/12:30@2x.mp4",
        "s3://bucket/a@b?endpoint_override=http://localhost:9000&scheme=http",
        "s3://bucket?endpoint_override=localhost:9000",
        "s3://bucket/clip?.mp4",
        "hdfs://namenode:8020/user/a@b",
        "file:///data/a:b@c",
    ],
)
def test_a_uri_without_credentials_is_unchanged(uri):
    assert files.redact_credentials(uri) == uri
    check_no_credentials(uri)


def test_commands_refuse_credentials_without_repeating_them(table_job, s3):
    uri = s3.uri("out.csv").replace("://", f"://{KEY_ID}:{SECRETS[1]}@")
    mirror = f"http://{parse_qs(urlsplit(s3.uri('')).query)['endpoint_override'][0]}"
    commands = [
        lambda: pipeline.run(table_job, f"output={uri}"),
        lambda: pipeline.export(table_job, "scores", uri),
        lambda: pipeline.bundle(uri, table_job.parent / "bundle"),
        lambda: pipeline.fetch("youtube8m", uri, mirror=mirror),
    ]
    for command in commands:
        with pytest.raises(pipeline.InputError, match="holds credentials") as error:
            command()
        assert not any(part in str(error.value) for part in (KEY_ID, *SECRETS[1].split("/")))
