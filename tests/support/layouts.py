"""Writes small datasets in the formats of Hugging Face, img2dataset and kohya."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import webdataset as wds

from tests.support.data import SHAPES, image_bytes

IMAGE = pa.struct([("bytes", pa.binary()), ("path", pa.string())])


def write_files(folder, files):
    for name, data in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parquet(table, **options):
    """Returns the bytes of a Parquet file, from a dict of columns, a list of rows or a table."""
    table = pa.Table.from_pylist(table) if isinstance(table, list) else pa.table(table)
    output = pa.BufferOutputStream()
    pq.write_table(table, output, **options)
    return output.getvalue().to_pybytes()


def jpeg(number):
    return image_bytes(*SHAPES[number % len(SHAPES)])


def write_hub_parquet(folder, counts):
    """Writes a dataset with an Image column, as `push_to_hub` does. Returns the keys."""
    keys = []
    for part, count in enumerate(counts):
        name = f"train-{part:05}-of-{len(counts):05}.parquet"
        numbers = range(count)
        columns = {
            "image": pa.array([{"bytes": jpeg(n), "path": f"{n}.jpg"} for n in numbers], IMAGE),
            "text": pa.array([f"row {n} of part {part}" for n in numbers], pa.string()),
            "label": pa.array(numbers, pa.int64()),
        }
        write_files(folder, {f"data/{name}": parquet(columns, row_group_size=4)})
        keys += [f"{name}:{number}" for number in numbers]
    write_files(folder, {"README.md": "---\nconfigs: []\n---\n", ".gitattributes": ""})
    return keys


def write_img2dataset(folder, counts):
    """Writes img2dataset's output, in random order and with every fifth download failed.

    Returns the keys of the successful downloads.
    """
    folder.mkdir(parents=True, exist_ok=True)
    keys = []
    for shard, count in enumerate(counts):
        rows = []
        successes = 0
        with wds.TarWriter(str(folder / f"{shard:05}.tar")) as writer:
            for number in random.Random(shard).sample(range(count), count):
                key = f"{shard:05}{number:04}"
                has_failed = number % 5 == 4
                height, width = (None, None) if has_failed else SHAPES[number % len(SHAPES)]
                row = {"caption": f"alt text {key}", "url": f"http://127.0.0.1:9/{key}", "key": key}
                row |= {"status": "failed_to_download" if has_failed else "success"}
                row |= {"error_message": "HTTP Error 404" if has_failed else None}
                row |= {"width": width, "height": height, "exif": None if has_failed else "{}"}
                rows.append(row)
                if not has_failed:
                    members = {"jpg": jpeg(number), "txt": row["caption"], "json": row}
                    writer.write({"__key__": key, **members})
                    keys.append(key)
                    successes += 1
        stats = {"count": count, "successes": successes, "failed_to_download": count - successes}
        table = parquet(rows, row_group_size=100)
        stats = json.dumps(stats, indent=4)
        write_files(folder, {f"{shard:05}.parquet": table, f"{shard:05}_stats.json": stats})
    return keys


def write_kohya(folder):
    """Writes two concept folders. One has captions. The other has none, and one cached latent."""
    files = {f"img/3_sks dog/dog ({n}).jpg": jpeg(n) for n in range(4)}
    files |= {f"img/3_sks dog/dog ({n}).txt": f"sks dog, pose {n}" for n in range(4)}
    files |= {f"img/1_dog/{n:04}.jpg": jpeg(n) for n in range(5)}
    files |= {"img/1_dog/0001.npz": b"PK", "model/sample/step_100.png": jpeg(0), "log/events": ""}
    return write_files(folder, files) / "img"


def write_image_folder(folder, count):
    """Writes a folder for `load_dataset("imagefolder")`. Returns the keys."""
    rows = [{"file_name": f"{n:04}.jpg", "text": f"row {n}", "rating": n % 5} for n in range(count)]
    files = {f"train/{n:04}.jpg": jpeg(n) for n in range(count)}
    write_files(folder, files | {"train/metadata.jsonl": jsonl(*rows)})
    return [f"train/{n:04}" for n in range(count)]
