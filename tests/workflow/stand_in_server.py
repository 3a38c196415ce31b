"""Serves a model that the tests steer through its texts: `python -m ... FOLDER [LIMIT=N ...]`."""

import json
import sys
import time
from pathlib import Path

from bayesian_transformer._workflow.serving import limits, serve


def answer(text):
    return {"prediction": text[:20].upper(), "confidence": len(text) or None, "tags": []}


class StandIn:
    """Records its batches in the folder, and stays in "hold" while a file of that name exists."""

    fields = {"prediction": str, "confidence": float, "tags": list[str]}  # noqa: RUF012

    def __init__(self, folder):
        self.folder = folder

    def predict(self, texts):
        with (self.folder / "batches").open("a") as record:
            record.write(json.dumps(texts) + "\n")
        while "hold" in texts and (self.folder / "hold").exists():
            time.sleep(0.005)
        for text in texts:
            if text.startswith("raise"):
                raise ValueError(text) from KeyError(text)
            if text.startswith("panic"):
                raise BaseException(text)
        return [{"tags": {x}} if x.startswith("unfit") else answer(x) for x in texts if x != "drop"]


if __name__ == "__main__":
    for setting in sys.argv[2:]:
        name, value = setting.split("=")
        setattr(limits, name, json.loads(value))
    serve(lambda: StandIn(Path(sys.argv[1])), "127.0.0.1", 0)
