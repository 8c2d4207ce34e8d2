"""Saves real logits of three public models. Needs PyTorch and transformers."""

import sys
from pathlib import Path

import numpy as np

MODELS = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}

# Model-written, to range from one certain next token to a very flat guess.
PROMPTS = (
    "The United States of",
    "One, two, three, four,",
    "import numpy as",
    "Thank you very",
    "The capital of Italy is",
    "She opened the door and",
    "To make bread, you first need to",
    "The committee said on Tuesday that",
    "My favourite thing about winter is",
    "Scientists have discovered a",
    "def parse(text):\n    return",
    "In the end, he decided that the",
    "Der Zug nach Berlin ist",
    "His name was",
    "Yesterday I bought a",
    "The",
)


def save_all(folder: Path) -> None:
    import torch
    import transformers

    folder.mkdir(parents=True, exist_ok=True)
    for name, repository in MODELS.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
        masked = name == "xlm-roberta"
        kind = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
        model = kind.from_pretrained(repository, dtype=torch.float32)
        rows = []
        for prompt in PROMPTS:
            inputs = tokenizer(f"{prompt} <mask>" if masked else prompt, return_tensors="pt")
            # A masked model's last token is its end of sequence.
            rows.append(model(**inputs).logits[0, -2 if masked else -1].detach().numpy())
        np.save(folder / f"{name}.npy", np.stack(rows))


if __name__ == "__main__":
    save_all(Path(sys.argv[1]))
