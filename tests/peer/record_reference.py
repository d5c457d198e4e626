"""Records llama.cpp's logits and perplexity in tests/data/reference, for tests/reference.rs.

Run tests/peer/setup, then this with $PEER/venv/bin/python.

conda-forge's llama.cpp hands batches of 32 tokens or more to BLAS, which multiplies decoded weights in f32.
So these logits carry no error from rounded activations.
"""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from peer import ROOT, installed, run

OUT = ROOT / "tests/data/reference"
TEXT = OUT / "text.txt"
COLUMNS = 64


def record_logits(model: Path, ids: list[int], scratch: Path) -> None:
    """Keeps the columns that `sample` in tests/reference.rs takes."""
    run(installed("bin/llama-eval"), "logits", model, scratch / "logits", *ids)
    logits = np.fromfile(scratch / "logits", "<f4").reshape(len(ids), -1)
    rows, width = logits.shape
    turns = np.arange(COLUMNS) * rows + np.arange(rows)[:, None]
    columns = turns * (width - 1) // (COLUMNS * rows - 1)
    np.take_along_axis(logits, columns, axis=1).astype("<f2").tofile(OUT / f"{model.stem}.f16")


def synthetic(model: Path, scratch: Path) -> dict[str, Any]:
    reader = gguf.GGUFReader(model)
    vocabulary = next(int(tensor.shape[1]) for tensor in reader.tensors if tensor.name == "token_embd.weight")
    # Models named after a format test only that. The others' ids reach past a page of the cache.
    count = 40 if model.stem in gguf.GGMLQuantizationType.__members__ else 100
    ids = [0, vocabulary - 1, *np.random.RandomState(0).randint(vocabulary, size=count - 2).tolist()]
    record_logits(model, ids, scratch)
    return {"checksum": int(np.fromfile(model, "<u8").sum()), "ids": ids}


def trained(model: Path, scratch: Path) -> dict[str, Any]:
    ids = json.loads(run(installed("conda/bin/llama-tokenize"), "-m", model, "-f", TEXT, "--ids").stdout)[:40]
    record_logits(model, ids, scratch)
    done = run(installed("conda/bin/llama-perplexity"), "-m", model, "-f", TEXT, "--device", "none", "-fa", "off")
    (perplexity,) = re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)
    return {"perplexity": float(perplexity), "ids": ids}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # The test saves every model, and then fails if one is not yet recorded.
        command = ["cargo", "test", "--test", "reference", "synthetic_models_are_the_recorded_ones"]
        subprocess.run(command, cwd=ROOT, env={**os.environ, "SNUGFIT_SAVE_MODELS": name}, stdout=subprocess.DEVNULL)
        index = {model.stem: synthetic(model, scratch) for model in sorted(scratch.glob("*.gguf"))}
        if not index:
            raise SystemExit("error: the test saved no models\n  see cargo's messages above")
        for stem in ["smollm2-F16", "smollm2-Q8_0"]:
            index[stem] = trained(installed(f"models/{stem}.gguf"), scratch)
    lines = [f'"{stem}": {json.dumps(entry)}' for stem, entry in index.items()]
    (OUT / "index.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
