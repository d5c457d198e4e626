"""Records tests/data/embeddings.json: texts, and their embeddings by sentence-transformers and by transformers.

Needs `pip install sentence-transformers`. Each vector has unit length, and is kept as f16 in hexadecimal.
"""

import json
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoTokenizer

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = [
    "A cat sleeps on the warm windowsill.",
    "Hi",
    "Naïve café owners in 東京 don't charge $3.50 — UNBELIEVABLY!",
    " ".join(f"Train {number} leaves platform {number % 7} at noon." for number in range(9)),
    "The kitten naps in the sun.",
]


def pack(vector: torch.Tensor) -> str:
    unit = torch.nn.functional.normalize(vector, dim=0)
    return str(unit.numpy().astype(">f2").tobytes().hex())


def main() -> None:
    torch.set_grad_enabled(False)
    encoder = SentenceTransformer(ENCODER, device="cpu")
    rows = encoder.encode(TEXTS, output_value="token_embeddings")
    tokenizer, decoder = AutoTokenizer.from_pretrained(DECODER), AutoModel.from_pretrained(DECODER, dtype=torch.float32)
    hidden = [decoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    record = {
        "texts": TEXTS,
        "encoder": [pack(vector) for vector in encoder.encode(TEXTS, convert_to_tensor=True)],
        "encoder first": [pack(each[0]) for each in rows],
        "decoder": [pack(each[-1]) for each in hidden],
        "decoder mean": [pack(each.mean(0)) for each in hidden],
        "decoder lengths": [round(float(each[-1].norm()), 3) for each in hidden],
    }
    path = Path(__file__).parents[1] / "data" / "embeddings.json"
    path.write_text(json.dumps(record, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
