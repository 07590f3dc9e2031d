"""The baselines of `clip`, `index` and `clip_small`: SigLIP 2 as a user of `transformers` runs it.

`Siglip` serves `torch_worker`. For the other two cases this module is a script, as `script.py` describes.
"""

import json
import sys
import time
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from PIL import Image
from torch import nn
from torch.nn import functional


class Siglip(nn.Module):
    """The base size with random weights, and the library's own loss."""

    def __init__(self, vocab_size: int, layers: int) -> None:
        super().__init__()
        depth = {"num_hidden_layers": layers}
        config = transformers.SiglipConfig(text_config=depth | {"vocab_size": vocab_size}, vision_config=depth)
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, task: str, batch: dict[str, Any]) -> Any:
        return self.model(input_ids=batch["ids"], pixel_values=batch["pixels"], return_loss=True).loss


class Pretrained:
    """A hub model behind its own processor. Each public method is a request, which is timed."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._device, dtype = torch.device(job["device"]), getattr(torch, job["dtype"])
        self._autocast = torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32)
        self._model = transformers.AutoModel.from_pretrained(job["model"]).to(self._device)
        self._processor = transformers.AutoProcessor.from_pretrained(job["model"])
        for name, parameter in self._model.named_parameters():
            parameter.requires_grad_(name in job.get("trained", ()))
        self._trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, 1e-5, fused=True) if self._trained else None

    @torch.inference_mode()
    def embed_pictures(self, paths: list[str], batch_size: int) -> None:
        batches: Iterable[Any] = torch.utils.data.DataLoader(
            paths, batch_size, collate_fn=self._pixels, num_workers=0 if self._device.type == "cpu" else 8
        )
        for pixels in batches:
            self._picture_vectors(pixels).cpu()

    @torch.inference_mode()
    def embed_texts(self, texts: list[str]) -> None:
        self._text_vectors(texts).cpu()

    def step(self, paths: list[str], texts: list[str], owners: list[int]) -> None:
        """Train on pictures with their captions. A picture is encoded once, however many captions it has."""
        assert self._optimizer
        logits = (
            self._model.logit_scale.exp() * self._text_vectors(texts) @ self._picture_vectors(self._pixels(paths)).T
        )
        own = torch.arange(len(texts)), torch.tensor(owners)
        loss = -(logits.log_softmax(0)[own] + logits.log_softmax(1)[own]).mean() / 2
        loss.backward()
        nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        loss.item()

    def _pixels(self, paths: list[str]) -> Any:
        photos = [Image.open(path).convert("RGB") for path in paths]
        return self._processor(images=photos, return_tensors="pt").pixel_values

    def _picture_vectors(self, pixels: Any) -> Any:
        with self._autocast:
            return functional.normalize(self._model.vision_model(pixels.to(self._device)).pooler_output.float())

    def _text_vectors(self, texts: list[str]) -> Any:
        options = {"padding": "max_length", "max_length": 64, "truncation": True, "return_tensors": "pt"}
        ids = self._processor(text=[text.lower() for text in texts], **options).input_ids
        with self._autocast:
            return functional.normalize(self._model.text_model(ids.to(self._device)).pooler_output.float())


def main() -> None:
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    model = Pretrained(json.loads(sys.argv[1]))
    print(json.dumps({"torch": torch.__version__, "transformers": transformers.__version__}), flush=True)
    for method, *arguments in map(json.loads, sys.stdin):
        began = time.perf_counter()
        getattr(model, method)(*arguments)
        print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    main()
