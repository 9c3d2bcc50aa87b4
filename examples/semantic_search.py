"""Embeds an encrypted query with MiniLM and scores it against the server's documents, in one circuit."""

import argparse
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel, AutoTokenizer, BatchEncoding

import ringloom as rl

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = Path(__file__).with_name("sentences.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("query")
    parser.add_argument("--tokens", type=int, default=32, help="every text is padded or cut to this length")
    parser.add_argument("--documents", type=Path, default=SENTENCES, help="the server's texts, one to a line")
    parser.add_argument("--calibration", type=Path, default=SENTENCES, help="typical queries, one to a line")
    options = parser.parse_args()

    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).requires_grad_(False)
    documents, queries = (path.read_text("utf-8").splitlines() for path in (options.documents, options.calibration))

    def tokens(texts: list[str]) -> BatchEncoding:
        return tokenizer(texts, padding="max_length", max_length=options.tokens, truncation=True, return_tensors="pt")

    def embed(**inputs: Tensor) -> Tensor:
        mask = inputs["attention_mask"][..., None]
        return F.normalize((model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1))

    index = embed(**tokens(documents))

    def similarities(**inputs: Tensor) -> Tensor:
        return embed(**inputs) @ index.T

    circuit = rl.build(similarities, kwargs=tokens(queries[:1]), calibration=tokens(queries), tolerance=2e-2)
    print(circuit.report())

    client, query = circuit.new_client(), tokens([options.query])
    scores, clear = client.decrypt(circuit.server(client.evaluation_keys)(client.encrypt(query))), similarities(**query)
    for at in scores[0].argsort(descending=True)[:3]:
        print(f"{scores[0, at]:.3f} (PyTorch {clear[0, at]:.3f})  {documents[at]}")


if __name__ == "__main__":
    main()
