"""Finds and runs what tests/peer/setup installs."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_CACHE = os.environ.get("SNUGFIT_CACHE") or Path(
    os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "snugfit-dev"
)
PEER = Path(os.environ.get("PEER") or Path(_CACHE, "peer"))


def installed(name: str) -> Path:
    """A file under $PEER."""
    if not (PEER / name).exists():
        sys.exit(f"error: {PEER / name} is missing\n  run tests/peer/setup{' --native' if 'native' in name else ''}")
    return PEER / name


def run(*command: object, env: dict[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Runs a command with more variables in its environment, and shows its messages only if it fails."""
    words = [str(word) for word in command]
    done = subprocess.run(words, env={**os.environ, **(env or {})}, capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(f"{done.stderr}error: {' '.join(words[:3])} ended with status {done.returncode}")
    return done


def build() -> Path:
    print("building snugfit", file=sys.stderr)
    command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    messages = map(json.loads, run(*command, "--manifest-path", ROOT / "Cargo.toml").stdout.splitlines())
    return next(Path(message["executable"]) for message in messages if message.get("executable"))


def use_adapter(snugfit: Path) -> bool:
    """Puts both programs on a GPU, else on the driver in VK_DRIVER_FILES, else on $PEER's. Tells if it is software."""
    if any(each["kind"] != "software" for each in json.loads(run(snugfit, "devices", "--json").stdout)):
        return False
    lavapipe = next(installed("conda/share/vulkan/icd.d").glob("lvp_icd*.json"))
    os.environ.setdefault("VK_DRIVER_FILES", str(lavapipe))
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [str(PEER / "loader"), os.environ.get("LD_LIBRARY_PATH")]))
    # llama.cpp passes over a software adapter unless it is named, and is slower with imitated cooperative matrices.
    os.environ.update(GGML_VK_VISIBLE_DEVICES="0", GGML_VK_DISABLE_COOPMAT="1", GGML_VK_DISABLE_COOPMAT2="1")
    return True
