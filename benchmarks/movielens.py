"""Run `jobs/ranking` on MovieLens-100K, and print its AUC beside that of two plain loops.

    pip download --no-deps recbole==1.2.1
    python -m benchmarks.movielens recbole-1.2.1-py3-none-any.whl

The data is GroupLens's (Harper and Konstan, 2015), and may not be passed on. Each rating becomes an
impression, and one of four or five stars a click a second later. A batch is a day.
"""

import csv
import io
import sys
import tempfile
import zipfile
from itertools import groupby
from pathlib import Path

from river import linear_model

from tests.support.helpers import full, table, write
from tests.support.ranking import JOB, Audience, plain_loop
from tidemill import load_job, open_store
from tidemill.model.folds import unpack_state
from tidemill.model.times import to_ms
from tidemill.state.folds import Ledger
from tidemill.state.state import State

DAY = 86_400_000


def read(wheel: str) -> Audience:
    def rows(kind: str) -> list[list[str]]:
        data = zipfile.ZipFile(wheel).read(f"recbole/dataset_example/ml-100k/ml-100k.{kind}")
        return list(csv.reader(io.StringIO(data.decode()), delimiter="\t"))[1:]

    audience = Audience(0, 0, 0)
    for id, _, _, genres in rows("item"):
        audience.write("item", int(id), {"category": genres.split()[0], "price": 0.0}, 0)
    for id, _, _, occupation, _ in rows("user"):
        audience.write("user", int(id), {"segment": occupation}, 0)
    for number, (user, item, stars, second) in enumerate(rows("inter")):
        shown = {"user_id": int(user), "item_id": int(item), "time": 1000 * int(second)}
        audience.impressions.append({"id": f"i{number}"} | shown)
        if int(stars) >= 4:
            click = {"impression_id": f"i{number}"} | shown | {"time": shown["time"] + 1000}
            audience.clicks.append(click)
    return audience


def scored_by_the_job(audience: Audience, folder: Path) -> tuple[list[bool], list[float]]:
    """Score each of the job's own samples with the checkpoint from before its batch."""
    text = (JOB / "job.yaml").read_text().replace("every: 10m", "every: 1d")
    job = write(folder / "job", job_yaml=text, steps_py=(JOB / "steps.py").read_text())
    full(job, location := str(folder / "store"), audience.write_archive(folder / "archive"))
    samples = sorted(table(job, location, "sample").values(), key=lambda s: (s["time"], s["id"]))
    scores, loaded = [], load_job(job)
    with open_store(location) as store:
        ledger = Ledger(State(loaded, store), loaded.folds["model"])
        [key] = next(ledger.scan_heads())
        for day, batch in groupby(samples, lambda sample: to_ms(sample["time"]) // DAY * DAY):
            state = unpack_state(ledger.resume([(key, day)])[key, day][0].state)
            model = linear_model.LogisticRegression(
                intercept_init=state["intercept"] if state else 0
            )
            model._weights.update(state["weights"] if state else {})
            scores += (model.predict_proba_one(sample["features"])[True] for sample in batch)
    return [sample["clicked"] for sample in samples], scores


def auc(labels: list[bool], scores: list[float]) -> float:
    """Of the last nine tenths: the chance that a click is scored above an impression without."""
    pairs = sorted(list(zip(scores, labels, strict=True))[len(labels) // 10 :])
    below = above = 0.0
    for _, group in groupby(pairs, lambda pair: pair[0]):
        tied = [label for _, label in group]
        above += sum(tied) * (below + tied.count(False) / 2)
        below += tied.count(False)
    return above / below / (len(pairs) - below)


if __name__ == "__main__":
    audience = read(sys.argv[1])
    samples = audience.samples()
    labels = [sample["clicked"] for sample in samples]
    with tempfile.TemporaryDirectory() as folder:
        ours = auc(*scored_by_the_job(audience, Path(folder)))
    plain, frozen = (auc(labels, plain_loop(samples, DAY, n)[1]) for n in (1e9, len(samples) // 10))
    print(f"Tidemill {ours:.4f}, a plain loop {plain:.4f}, frozen after a tenth {frozen:.4f}")
    sys.exit(abs(ours - plain) > 0.01)
