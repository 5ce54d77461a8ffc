"""Tests of base models loaded from a mock Hugging Face Hub and from corrupt directories."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from diffusers import FluxFillPipeline
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from benchmarks.miniature import create_random_pipeline
from stedit import Editor, InputError
from stedit.models.factory import create_initial_weights
from stedit.models.model_card import ModelCard
from stedit.storage.hub import fetch_base, get_portable_name
from stedit.storage.license import find_license
from stedit.training.engine import export_model
from stedit.training.resolution import resolve_pretrain_spec
from tests.support import create_engine, load_small_recipe, render_sign

COMMIT = "a" * 40


@pytest.fixture
def downloads(base, tmp_path, monkeypatch):
    """Serve `base` under any name that ends in /fill, and yield the requested file names."""
    files = {p.relative_to(base).as_posix(): p.read_bytes() for p in base.rglob("*") if p.is_file()}
    files["flux1-fill-dev.safetensors"] = b"a second copy of the weights"
    files["README.md"] = b"---\nlicense: other\nlicense_name: own\nlicense_link: LICENSE\n---\n"
    requested_files = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers = self.path.partition("?")[0], 200, {"X-Repo-Commit": COMMIT}
            if "/fill" not in path:
                status, body, headers = 404, b"", {"X-Error-Code": "RepoNotFound"}
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": name, "size": len(data), "oid": COMMIT}
                    for name, data in files.items()
                ]
                body = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                body = json.dumps({"id": "any/fill", "sha": COMMIT}).encode()
            elif path.startswith("/gated/"):
                status, body, headers = 401, b"", {"X-Error-Code": "GatedRepo"}
            else:
                requested_files.append(name := path.partition("/resolve/")[2].partition("/")[2])
                body = files[name]
                headers["ETag"] = hashlib.sha1(body).hexdigest()
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield requested_files
        server.shutdown()


def get_edit_bytes(editor):
    image, box = render_sign()
    return editor.edit(image, "Quiet", box=box).tobytes()


def create_untrained_editor(base):
    card = ModelCard.from_recipe(load_small_recipe("paper", base, "sampler.steps=2"), "pretrain")
    return Editor(card, create_initial_weights(card.model_spec, 0))


def test_hub_model_matches_local_model_and_downloads_only_required_files(downloads, base, store):
    resolve_pretrain_spec(store, load_small_recipe("paper", "open/fill"), None)
    assert downloads and not any(name.endswith(".safetensors") for name in downloads)
    assert get_edit_bytes(create_untrained_editor("open/fill")) == get_edit_bytes(
        create_untrained_editor(base)
    )
    assert create_untrained_editor("open/fill").card.model.base == f"open/fill@{COMMIT}"
    assert "flux1-fill-dev.safetensors" not in downloads


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "gated/fill",
            "is gated. Accept its licence at https://huggingface.co/gated/fill.*HF_TOKEN",
        ),
        ("no/such", "neither a directory nor a hub model"),
        ("./no/such/folder", "no such directory"),
    ],
)
def test_unavailable_base_error_suggests_fix(downloads, store, name, message):
    with pytest.raises(InputError, match=message):
        resolve_pretrain_spec(store, load_small_recipe("paper", name), None)


def test_license_is_read_from_the_hub_if_the_base_is_accessible(downloads):
    link = "https://huggingface.co/open/fill/blob/main/LICENSE"
    assert find_license(f"open/fill@{COMMIT}") == ("other", "own", link)
    assert find_license("gated/fill") is None and find_license("no/such") is None


def test_portable_name_of_a_cached_snapshot_is_its_hub_name(downloads):
    snapshot = str(fetch_base("open/fill-cached"))
    assert get_portable_name(snapshot) == f"open/fill-cached@{COMMIT}"


def test_url_is_rejected_without_leaking_password():
    with pytest.raises(InputError, match="not a URL") as raised:
        load_small_recipe("paper", "https://me:secret@host.invalid/flux")
    assert "secret" not in str(raised.value)


@pytest.fixture
def copy(base, tmp_path):
    return shutil.copytree(base, tmp_path / "a copy")


def find_first_file(directory, pattern):
    return min(directory.glob(pattern))


def replace_bytes(file, old, new):
    file.write_bytes(file.read_bytes().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shutil.rmtree(f / "scheduler"), "scheduler_config.json is missing"),
        (lambda f: shutil.rmtree(f / "tokenizer_2"), "tokenizer_config.json is missing"),
        (lambda f: (f / "tokenizer_2/tokenizer.json").unlink(), "tokenizer.json is missing"),
        (
            lambda f: find_first_file(f, "transformer/*.safetensors").unlink(),
            "safetensors is missing",
        ),
        (
            lambda f: find_first_file(f, "vae/*.safetensors").write_text("version https://git-lfs"),
            "truncated",
        ),
        (
            lambda f: replace_bytes(f / "transformer/config.json", b"384", b"64"),
            "has in_channels=64",
        ),
        (lambda f: replace_bytes(f / "vae/config.json", b"}", b""), "not valid JSON"),
    ],
)
def test_corrupt_base_directory_is_rejected_before_training(copy, store, damage, message):
    damage(copy)
    with pytest.raises(InputError, match=message):
        resolve_pretrain_spec(store, load_small_recipe("paper", copy), None)


@pytest.mark.parametrize("part", ["transformer", "vae", "text_encoder", "text_encoder_2"])
def test_missing_weight_raises_input_error(copy, part):
    file = max(copy.glob(f"{part}/*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del tensors[min(tensors)]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(InputError, match="missing weights"):
        create_untrained_editor(copy)


def test_model_accepts_moved_base_and_rejects_different_weights(process_group, base, copy, store):
    recipe = load_small_recipe("lora", copy, "sampler.steps=2")
    export_model(create_engine(recipe), ModelCard.from_recipe(recipe, "cooldown"), store)
    expected = get_edit_bytes(Editor.load(store))
    shutil.rmtree(copy)
    with pytest.raises(InputError, match=r"no such directory.*--base"):
        Editor.load(store)
    assert get_edit_bytes(Editor.load(store, base=base)) == expected
    FluxFillPipeline.from_pretrained(base).save_pretrained(resharded := copy.parent / "again")
    assert get_edit_bytes(Editor.load(store, base=resharded)) == expected
    create_random_pipeline(seed=1).save_pretrained(copy, max_shard_size="100KB")
    with pytest.raises(InputError, match="different weights"):
        Editor.load(store)
