"""The baseline of the `prepare` case, in a process of its own: transformers' DETR behind its own image processor.

Its argument is JSON. It saves its random weights for us, then answers each line, a batch size, with the seconds taken.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image


def _model() -> Any:
    """Of the sizes of facebook/detr-resnet-50."""
    torch.manual_seed(0)
    resnet = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=resnet, num_labels=91))
    for name, buffer in model.model.backbone.named_buffers():
        if name.endswith("running_var"):
            buffer.fill_(2)  # This keeps the features within float16.
    return model.eval()


def _aspect(path: Path) -> float:
    with Image.open(path) as photo:
        return photo.width / photo.height


def main() -> None:
    job = json.loads(sys.argv[1])
    transformers.logging.disable_progress_bar()
    torch.backends.cudnn.allow_tf32 = False  # We compute in float32 too.
    model, device = _model(), torch.device(job["device"])
    model.save_pretrained(job["model"])
    model.to(device)
    processor = transformers.DetrImageProcessor(size={"max_height": job["size"], "max_width": job["size"]})
    paths = sorted(Path(job["photos"]).iterdir(), key=_aspect)  # So its batches need the least padding.

    @torch.inference_mode()
    def detect(batch: list[Path]) -> None:
        photos = [Image.open(path).convert("RGB") for path in batch]
        outputs = model(**processor(images=photos, return_tensors="pt").to(device))
        processor.post_process_object_detection(outputs, threshold=0)[-1]["boxes"].cpu()  # Waits for the device.

    detect(paths[:2])
    print(json.dumps({"torch": torch.__version__, "transformers": transformers.__version__}), flush=True)
    for batch_size in map(int, sys.stdin):
        began = time.perf_counter()
        for start in range(0, len(paths), batch_size):
            detect(paths[start : start + batch_size])
        print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    main()
