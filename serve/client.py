"""An example client: python serve/client.py photo.jpg OLD NEW edited.png"""

import os
import sys
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter, Retry


def main(image_path: str, old_text: str, new_text: str, output_path: str) -> None:
    """Replace `old_text` with `new_text` through the server, and write `output_path`."""
    if Path(output_path).exists():
        sys.exit(f"{output_path} already exists: pass another output path")
    session = requests.Session()
    # An edit request changes no server state, so the POST is safe to retry.
    retry = Retry(5, allowed_methods=None, status_forcelist=[429, 500, 503], backoff_factor=1)
    url = os.environ.get("STEDIT_URL", "http://127.0.0.1:8000")
    session.mount(url, HTTPAdapter(max_retries=retry))
    if token := os.environ.get("STEDIT_TOKEN"):
        session.headers["Authorization"] = f"Bearer {token}"
    response = session.post(
        f"{url}/v1/edit",
        data={"find": old_text, "text": new_text, "read": "true"},
        files={"image": Path(image_path).read_bytes()},
        timeout=600,
    )
    if not response.ok:
        sys.exit(response.json()["detail"])
    # Open exclusively, because the file may have been created during the request.
    file = Path(output_path).open("xb")  # noqa: SIM115
    try:
        with file:
            file.write(response.content)
    except OSError:
        Path(output_path).unlink()  # A truncated file would make the next attempt fail.
        raise
    print(response.headers.get("X-Stedit-Edits", ""))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
