"""Drawing throughput against each user's speed, as concurrency moves along each policy's curve."""

import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path

from dspark_plugin.commands.plan._report import Row
from dspark_plugin.support import MAX_BYTES, InputError, read_bytes, write_bytes
from dspark_plugin.support.reports import Output

PICTURE_FORMATS = ("png", "svg", "pdf")
_TITLE = "Simulated frontier"


def check_picture(path: Path, inputs: Sequence[Path | None]) -> None:
    if path.suffix.lower().lstrip(".") not in PICTURE_FORMATS:
        raise InputError(f"--out needs a name that ends in one of {', '.join(PICTURE_FORMATS)}, not {path.name}")
    if not importlib.util.find_spec("matplotlib"):
        raise InputError('--out needs the `plots` extra; in a clone: pip install ".[plots]"')
    earlier = Output("a picture of dspark plan", lambda file: _TITLE.encode() in read_bytes(file, MAX_BYTES))
    earlier.check(path, inputs)


def save_picture(path: Path, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.set(title=_TITLE, xlabel="tokens a second for each user", ylabel="tokens a second in all")
    for number, policy in enumerate(dict.fromkeys(row.policy for row in rows)):
        points = [(row.user_tokens_per_s, row.tokens_per_s) for row in rows if row.policy == policy]
        if policy.startswith("fixed-"):
            axes.plot(*zip(*points, strict=True), color="0.8", label="fixed lengths" if number == 1 else None)
        else:
            axes.plot(*zip(*points, strict=True), "k:" if policy == "oracle" else "o-", label=policy)
    axes.legend()
    figure.savefig(picture := io.BytesIO(), format=path.suffix.lower().lstrip("."), metadata={"Title": _TITLE})
    write_bytes(path, picture.getvalue())
