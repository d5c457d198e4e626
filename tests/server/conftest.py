import os
from pathlib import Path

import pytest
from running import MODEL, Server


@pytest.fixture(scope="session")
def server():
    with Server("-c", "1024", "--quantize", "q8_0", "--alias", "smol") as running:
        yield running


@pytest.fixture(scope="session")
def thinker(server, tmp_path_factory):
    """SmolLM2, which `server` has downloaded, with a template that opens a think block on request."""
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "huggingface"
    repository = Path(os.environ.get("HF_HUB_CACHE") or Path(home) / "hub") / f"models--{MODEL.replace('/', '--')}"
    folder = tmp_path_factory.mktemp("thinker")
    for path in (repository / "snapshots" / (repository / "refs/main").read_text().strip()).iterdir():
        (folder / path.name).symlink_to(path)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}\n"
        "{{ m.reasoning_content }}{{ m.content }}<|im_end|>\n"
        "{% endfor %}<|im_start|>assistant\n{{ '<think>' if enable_thinking }}"
    )
    with Server("-c", "256", "--quantize", "q8_0", model=folder) as running:
        yield running
