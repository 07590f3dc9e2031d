"""The baseline of `search_command`: a whole script that prints a query's vector, as a user of `transformers` writes it.

It loads only the text tower, from the local cache. Its arguments are the model's hub name, the device and the query.
"""

import json
import sys

import torch
import transformers


def main() -> None:
    name, device, query = sys.argv[1:]
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=True)
    model = transformers.SiglipTextModel.from_pretrained(name, local_files_only=True).to(device)
    inputs = tokenizer([query.lower()], padding="max_length", max_length=64, truncation=True, return_tensors="pt")
    with torch.inference_mode():
        vector = torch.nn.functional.normalize(model(inputs.input_ids.to(device)).pooler_output)[0]
    print(json.dumps({"vector": vector.tolist(), "torch": torch.__version__, "transformers": transformers.__version__}))


if __name__ == "__main__":
    main()
