"""Classifies a sentence with DistilBERT, on a server that sees neither its words nor their number."""

import argparse
from pathlib import Path

from transformers import AutoModelForSequenceClassification, AutoTokenizer, BatchEncoding

import ringloom as rl

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SENTENCES = Path(__file__).with_name("sentences.txt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentence")
    parser.add_argument("--tokens", type=int, default=32, help="every sentence is padded or cut to this length")
    parser.add_argument("--calibration", type=Path, default=SENTENCES, help="typical sentences, one to a line")
    parser.add_argument("--circuit", type=Path, help="a file that keeps the circuit for the next run")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL).eval()

    def tokens(texts: list[str]) -> BatchEncoding:
        return tokenizer(texts, padding="max_length", max_length=options.tokens, truncation=True, return_tensors="pt")

    if options.circuit and options.circuit.exists():
        circuit = rl.load(options.circuit)
    else:
        texts = options.calibration.read_text(encoding="utf-8").splitlines()
        circuit = rl.build(model, kwargs=tokens(texts[:1]), calibration=tokens(texts), tolerance=2e-2)
        if options.circuit:
            circuit.save(options.circuit)
    print(circuit.report())

    client = circuit.new_client()
    server = circuit.server(client.evaluation_keys)
    encrypted = client.decrypt(server(client.encrypt(tokens([options.sentence]))))["logits"]
    for title, logits in (("Encrypted", encrypted), ("PyTorch", model(**tokens([options.sentence])).logits)):
        chance, label = logits[0].softmax(0).max(0)
        print(f"{title}: {model.config.id2label[int(label)]}, with a probability of {chance:.3f}")


if __name__ == "__main__":
    main()
