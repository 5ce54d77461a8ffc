"""Paths in the store: a directory or an s3:// prefix that holds datasets, runs and models."""

import errno
import functools
import hashlib
import io
import os
import posixpath
import re
import stat
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from pyarrow import fs
from pydantic import BaseModel, ValidationError

from stedit.errors import CorruptFileError, InputError

NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_S3_PREFIX = "s3://"
_S3_MAX_ATTEMPTS = 10
"""With backoff, these attempts take about a minute."""


def compute_checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def check_name(name: str, kind: str, reserved: tuple[str, ...]) -> None:
    """Raise `InputError` if `name` does not match `NAME_PATTERN` or is in `reserved`."""
    if not NAME_PATTERN.fullmatch(name) or name in reserved:
        raise InputError(
            f"{kind} name {name!r} must be up to 100 letters, digits, '.', '_' or '-', "
            f"start with a letter or digit, and not be {' or '.join(reserved)}"
        )


@dataclass(frozen=True)
class StoragePath:
    """A local or S3 path. It holds no credentials, so it can be sent to any worker."""

    uri: str
    endpoint: str | None = None

    @classmethod
    def parse(cls, uri: str | Path) -> StoragePath:
        text = str(uri).removeprefix("file://")
        if text.startswith(_S3_PREFIX):
            bucket = text.split("/")[2]
            if not bucket:
                raise InputError(f"{text}: expected s3://BUCKET/PREFIX")
            if "@" in bucket:
                raise InputError("set S3 credentials in the environment, not in the s3:// URI")
            endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
            return cls(text.rstrip("/"), endpoint or None)
        if "://" in text:
            raise InputError(f"{text}: only directories and s3:// URIs are supported")
        path = Path(text).expanduser().absolute()
        # Paths are compared as text. Only the filesystem knows where `..` leads after a link.
        steps_up = [parent for parent in (path, *path.parents) if parent.name == ".."]
        if steps_up:
            path = steps_up[0].resolve() / path.relative_to(steps_up[0])
        return cls(str(path))

    def __truediv__(self, name: str) -> StoragePath:
        return StoragePath(f"{self.uri}/{name}", self.endpoint)

    def __str__(self) -> str:
        return self.uri

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def parent(self) -> StoragePath:
        if self._is_root:
            return self
        return StoragePath(self.uri.rpartition("/")[0] or "/", self.endpoint)

    @property
    def _is_root(self) -> bool:
        return "/" not in self.path.rstrip("/")

    def rebase_onto(self, directory: StoragePath) -> StoragePath:
        """Return the path as one under `directory`, if symbolic links lead there; else itself."""
        if not (self.is_local and directory.is_local):
            return self
        real_path = Path(self.path).resolve()
        real_directory = Path(directory.path).resolve()
        if real_directory not in real_path.parents:
            return self
        return directory / str(real_path.relative_to(real_directory))

    def normalize(self) -> StoragePath:
        """Return the path with `.` and `..` resolved, since S3 treats them as literal names."""
        scheme = "" if self.is_local else _S3_PREFIX
        return StoragePath(scheme + posixpath.normpath(self.path), self.endpoint)

    @property
    def is_local(self) -> bool:
        return not self.uri.startswith(_S3_PREFIX)

    @property
    def path(self) -> str:
        """Return the path within `filesystem`, without the `s3://` prefix."""
        return self.uri.removeprefix(_S3_PREFIX)

    @property
    def filesystem(self) -> fs.FileSystem:
        if self.is_local:
            return fs.LocalFileSystem()
        return _get_s3_filesystem(self.path.split("/")[0], self.endpoint)

    def exists(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type != fs.FileType.NotFound)

    def list_children(self) -> list[StoragePath]:
        selector = fs.FileSelector(self.path, allow_not_found=True)
        try:
            entries = self.filesystem.get_file_info(selector)
        except FileNotFoundError:  # pyarrow still raises if the directory appears during the call.
            return []
        return [self / name for name in sorted(entry.base_name for entry in entries)]

    def is_file(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).is_file)

    def is_symlink(self) -> bool:
        return self.is_local and Path(self.path).is_symlink()

    def get_modified_time(self) -> datetime:
        """Return when this file was last written. Raise `FileNotFoundError` if it is missing."""
        modified_time: datetime | None = self.filesystem.get_file_info(self.path).mtime
        if modified_time is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.uri)
        return modified_time

    def compute_total_size(self) -> int:
        """Return the total size in bytes of all files under this directory."""
        return sum(self.list_file_sizes().values())

    def list_file_sizes(self) -> dict[str, int]:
        """Return the size in bytes of each file under this directory, by relative path."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=True)
        return {
            entry.path[len(self.path) :].lstrip("/"): entry.size
            for entry in self.filesystem.get_file_info(selector)
            if entry.is_file
        }

    def list_files(self, recursive: bool = False) -> list[StoragePath]:
        return self._list_entries(fs.FileType.File, recursive)

    def list_directories(self) -> list[StoragePath]:
        return self._list_entries(fs.FileType.Directory, False)

    def _list_entries(self, file_type: fs.FileType, recursive: bool) -> list[StoragePath]:
        """List entries of `file_type`, except hidden ones such as macOS adds to an archive."""
        entries = self.filesystem.get_file_info(fs.FileSelector(self.path, recursive=recursive))
        names = []
        for entry in entries:
            with suppress(UnicodeDecodeError):  # No label file can refer to a non-UTF-8 name.
                if entry.type == file_type:
                    names.append(entry.path[len(self.path) :].lstrip("/"))
        return [self / name for name in sorted(names) if "/." not in f"/{name}"]

    def delete(self) -> None:
        """Delete this file, or this directory recursively, if it exists. A link's target stays."""
        if self.is_symlink():
            Path(self.path).unlink(missing_ok=True)
        elif self.is_file():
            self.filesystem.delete_file(self.path)
        elif self.exists():
            self.filesystem.delete_dir(self.path)

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(self.filesystem.open_input_stream(self.path, None), 1 << 20)

    def read_bytes(self) -> bytes:
        with self.filesystem.open_input_file(self.path) as file:
            return bytes(file.read())

    def write_bytes(self, data: bytes) -> None:
        """Write `data` atomically: readers see the old file or the new one. S3 guarantees that."""
        if not self.is_local:
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(data)
            return
        self._write_atomically(data, os.replace)

    def copy_to(self, destination: StoragePath) -> None:
        """Copy an immutable file within one store, by a hard link or an S3 server-side copy."""
        if not self.is_local:
            self.filesystem.copy_file(self.path, destination.path)
            return
        destination.delete()
        Path(destination.path).parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(self.path, destination.path)
        except OSError:  # Linux refuses a link to another user's file, or across filesystems.
            destination.write_bytes(self.read_bytes())

    def create_exclusively(self, data: bytes) -> bool:
        """Write `data` only if the file does not exist, and return whether it was written.

        Of several concurrent calls, only one succeeds.
        """
        if not self.is_local:
            return _create_on_s3(self, data)
        try:
            self._write_atomically(data, os.link)
        except FileExistsError:
            return False
        return True

    def _write_atomically(self, data: bytes, move: Callable[[Path, Path], None]) -> None:
        """Write `data` to a temporary file, and `move` that onto the path or its symlink's target.

        A file that is replaced keeps its permission bits and, where allowed, its owner and group.
        """
        existing = None
        with suppress(FileNotFoundError):
            existing = Path(self.path).stat()
        if existing and move is os.replace and not stat.S_ISREG(existing.st_mode):
            Path(self.path).write_bytes(data)  # A pipe or a device must not be replaced.
            return
        target_path = Path(self.path).resolve()
        target_path.parent.mkdir(parents=True, exist_ok=True)
        temp_path = target_path.with_name(f".{uuid.uuid4().hex}.partial")
        # The temporary file is private until it has the group and mode of the file it replaces.
        opener = functools.partial(os.open, mode=0o600 if existing else 0o666)
        try:
            with open(temp_path, "wb", opener=opener) as file:
                if existing:
                    with suppress(OSError):  # Only root may set the owner, and FAT has none.
                        os.fchown(file.fileno(), -1, existing.st_gid)
                        os.fchown(file.fileno(), existing.st_uid, -1)
                    with suppress(OSError):
                        os.fchmod(file.fileno(), existing.st_mode & 0o777)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            move(temp_path, target_path)
        except OSError as error:
            raise type(error)(error.errno, error.strerror, self.path) from None
        finally:
            temp_path.unlink(missing_ok=True)

    def read_record[Record: BaseModel](self, record_type: type[Record]) -> Record:
        """Parse this JSON file as `record_type`.

        Raise `InputError` for an unknown `format_version`, else `CorruptFileError` if invalid.
        """
        try:
            return record_type.model_validate_json(self.read_bytes())
        except ValidationError as error:
            first_error = error.errors()[0]
            if any(entry["loc"] == ("format_version",) for entry in error.errors()):
                raise InputError(f"{self}: written by a newer stedit; upgrade to open it") from None
            field = ".".join(map(str, first_error["loc"])) or "file"
            raise CorruptFileError(f"{self}: corrupt {field} ({first_error['msg']})") from None

    def write_record(self, record: BaseModel) -> None:
        self.write_bytes(record.model_dump_json(indent=1).encode())


def open_store(uri: str | Path | StoragePath | None = None) -> StoragePath:
    """Validate and return the store at `uri`, else at STEDIT_STORE, else at ~/.stedit."""
    return open_directory(uri or os.environ.get("STEDIT_STORE") or "~/.stedit", "store")


def open_directory(uri: str | Path | StoragePath, label: str) -> StoragePath:
    """Check that `uri` can be a lasting directory, and return it. `label` names it in errors."""
    if isinstance(uri, StoragePath):
        return uri
    directory = StoragePath.parse(uri)
    if directory.is_local:
        if "runtime_resources/working_dir_files" in directory.path:
            raise InputError(
                f"{label} {uri} is in the Ray job's temporary directory, which Ray deletes: "
                "pass an absolute path or an s3:// URI"
            )
        if Path(directory.path).is_file():
            raise InputError(f"{label} {directory} is a file, not a directory")
        return directory
    bucket = StoragePath(_S3_PREFIX + directory.path.split("/")[0], directory.endpoint)
    try:
        # Use only 2 attempts, so that a wrong endpoint is reported quickly.
        filesystem = _get_s3_filesystem(bucket.name, directory.endpoint, max_attempts=2)
        bucket_type = filesystem.get_file_info(bucket.path).type
    except OSError as error:
        raise InputError(
            f"cannot reach {label} {directory}: check AWS_ENDPOINT_URL and your credentials "
            f"({error})"
        ) from None
    if bucket_type == fs.FileType.NotFound:
        raise InputError(
            f"{label} {directory}: bucket {bucket.name!r} does not exist; create it first"
        )
    return directory


def get_local_directory(store: StoragePath) -> Path:
    """Return the directory for logs and offline W&B runs, which need a local filesystem."""
    return Path(store.path) if store.is_local else Path("~/.stedit").expanduser()


@functools.cache
def _get_s3_filesystem(
    bucket: str, endpoint: str | None, max_attempts: int = _S3_MAX_ATTEMPTS
) -> fs.FileSystem:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    if endpoint is not None:
        # A custom endpoint does not need EC2's metadata service, which the client would probe.
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
        region = region or "us-east-1"
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or fs.resolve_s3_region(bucket),
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts),
    )


def _create_on_s3(file: StoragePath, data: bytes, max_attempts: int = _S3_MAX_ATTEMPTS) -> bool:
    import boto3  # pyarrow has no conditional writes.
    from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
    from botocore.exceptions import ConnectionError as BotoConnectionError

    bucket, _, key = file.path.partition("/")
    region = _get_s3_filesystem(bucket, file.endpoint).region
    try:
        client = boto3.Session().client("s3", endpoint_url=file.endpoint, region_name=region)
        client.put_object(Bucket=bucket, Key=key, Body=data, IfNoneMatch="*")
    except (BotoCoreError, ClientError) as error:
        response = getattr(error, "response", None) or {}
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if status == 412:
            return False
        if status == 409 and max_attempts > 1:  # A concurrent write, which may itself have failed.
            return _create_on_s3(file, data, max_attempts - 1)
        is_network_error = isinstance(error, BotoConnectionError | HTTPClientError)
        is_transient_status = status is not None and (status == 429 or status >= 500)
        error_type = ConnectionError if is_network_error or is_transient_status else OSError
        raise error_type(f"cannot write {file}: {error}") from None
    return True
