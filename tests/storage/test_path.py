from tempfile import TemporaryDirectory

import pytest

from stedit.data.shards import Manifest
from stedit.errors import InputError
from stedit.storage.path import open_store


@pytest.fixture(params=["folder", "s3"])
def any_store(request):
    if request.param == "s3":
        return open_store(request.getfixturevalue("s3_bucket") + "/a prefix/")
    return request.getfixturevalue("store")


def test_files_can_be_written_replaced_and_listed(any_store):
    file = any_store / "a" / "b.gz"
    assert not file.exists() and (any_store / "a").list_children() == []
    file.write_bytes(b"old")
    file.write_bytes(b"new")
    assert file.read_bytes() == b"new" and (any_store / "a").list_children() == [file]


def test_store_precedence_is_argument_then_environment_then_home(monkeypatch, tmp_path):
    assert open_store().name == ".stedit"
    monkeypatch.setenv("STEDIT_STORE", str(tmp_path / "env"))
    assert (open_store().name, open_store(tmp_path / "given").name) == ("env", "given")


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("gs://bucket", "only directories and s3://"),
        ("s3://key:secret@bucket/x", "credentials in the environment"),
        (__file__, "is a file"),
        ("/tmp/ray/session/runtime_resources/working_dir_files/pkg/out", "which Ray deletes"),
    ],
)
def test_unusable_store_is_refused(uri, message):
    with pytest.raises(InputError, match=message) as caught:
        open_store(uri)
    assert "secret" not in str(caught.value)


def test_missing_bucket_error_names_bucket(s3_bucket):
    with pytest.raises(InputError, match="bucket 'other' does not exist"):
        open_store("s3://other/x")


@pytest.mark.parametrize(
    ("content", "message"), [(b'{"format_version": 2}', "newer stedit"), (b'{"ori', "corrupt")]
)
def test_unreadable_record_raises_with_reason(store, content, message):
    (store / "manifest.json").write_bytes(content)
    with pytest.raises(InputError, match=f"manifest.json: .*{message}"):
        (store / "manifest.json").read_record(Manifest)


def test_copy_works_across_filesystems(store):
    (source := store / "shard").write_bytes(b"rows")
    with TemporaryDirectory(dir="/dev/shm") as directory:
        source.copy_to(destination := open_store(directory) / "copy")
        assert destination.read_bytes() == b"rows"
