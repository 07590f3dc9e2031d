"""Writes data in the forms in which it is published."""

import io
import json
import tarfile

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image


def jpeg(seed):
    patches = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(patches).resize((64, 48), Image.Resampling.NEAREST).save(file, "JPEG")
    return file.getvalue()


def caption(seed):
    return f"a dog number {seed}"


def write_parquet(path, rows, group=4):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=group)
    return path


def write_hub_parquet(path, seeds, group=4):
    rows = [{"image": {"bytes": jpeg(seed), "path": f"{seed}.jpg"}, "caption": caption(seed)} for seed in seeds]
    return write_parquet(path, rows, group)


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            data = content if isinstance(content, bytes) else content.encode()
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def write_webdataset(path, seeds):
    return write_tar(path, [m for seed in seeds for m in ((f"{seed}.jpg", jpeg(seed)), (f"{seed}.txt", caption(seed)))])


def write_img2dataset(folder, seeds, output_format, **further):
    """As img2dataset writes one shard, in which a further download has failed."""
    folder.mkdir(parents=True)

    def note(seed, error=None):
        status = "failed_to_download" if error else "success"
        described = {"caption": caption(seed), "url": f"https://example.org/{seed}.jpg", "key": f"{seed:09d}"}
        return (
            described | {"status": status, "error_message": error, "width": 64, "exif": "{}", "sha256": "00"} | further
        )

    notes = [note(999, "HTTP Error 404"), *map(note, seeds)]
    members = {}
    for seed in seeds:
        members |= {f"{seed:09d}.jpg": jpeg(seed), f"{seed:09d}.txt": caption(seed).encode()}
        members[f"{seed:09d}.json"] = json.dumps(note(seed)).encode()
    if output_format == "parquet":
        notes = [row | {"jpg": members.get(f"{row['key']}.jpg")} for row in notes]
    elif output_format == "webdataset":
        write_tar(folder / "00000.tar", members)
    else:
        (folder / "00000").mkdir()
        for name, data in members.items():
            (folder / "00000" / name).write_bytes(data)
    write_parquet(folder / "00000.parquet", notes)
    (folder / "00000_stats.json").write_text(json.dumps({"count": len(notes), "successes": len(seeds)}))
    return folder
