"""A made-up shop for `jobs/ranking`, and its samples and model from a plain loop.

Nothing here imports Tidemill, or the job's steps.
"""

import json
import math
import random
from collections import Counter
from itertools import groupby
from pathlib import Path

from river import linear_model, optim

JOB = Path(__file__).parents[2] / "jobs" / "ranking"
START, MINUTE = 1_700_000_400_000, 60_000
CATEGORIES, SEGMENTS = ("lamps", "rugs", "chairs", "clocks"), ("new", "regular")
KEYS = {"item": "item_id", "user": "user_id"}


class Audience:
    """Each user likes one category. Now and then an item or a user changes, or goes."""

    def __init__(self, impressions, users=20, items=30, pause_ms=20_000, seed=1):
        dice = self.dice = random.Random(seed)
        self.rows = {"item": {}, "user": {}}
        self.log, self.impressions, self.clicks = [], [], []
        for table, count in ("item", items), ("user", users):
            for id in range(count):
                self.write(table, id, self._made_up(table), START - MINUTE)
        self.first = {table: dict(rows) for table, rows in self.rows.items()}
        self.first_position, time = len(self.log) + 1, START
        for number in range(impressions):
            time += dice.randrange(1, 2 * pause_ms)
            if dice.random() < 0.05:
                table = dice.choice(list(KEYS))
                id = dice.randrange(items if table == "item" else users)
                goes = dice.random() < 0.15 and id in self.rows[table]
                self.write(table, id, None if goes else self._made_up(table), time)
            user, item = dice.randrange(users), dice.randrange(items)
            shown = {"user_id": user, "item_id": item, "time": time}
            self.impressions.append({"id": f"i{number}"} | shown)
            category = self.rows["item"].get(item, {}).get("category")
            if dice.random() < (0.6 if category == CATEGORIES[user % 4] else 0.1):
                clicked = time + int(dice.expovariate(1 / 120_000))  # some come too late to count
                self.clicks.append({"impression_id": f"i{number}"} | shown | {"time": clicked})

    def write(self, table, id, fields, time):
        before, after = self.rows[table].pop(id, None), None
        if fields:
            self.rows[table][id] = after = {KEYS[table]: id, **fields, "updated": time}
        source = {"table": table, "file": "log.1", "pos": len(self.log) + 1, "ts_ms": time}
        op = "d" if not after else "u" if before else "c"
        self.log.append({"op": op, "before": before, "after": after, "source": source})

    def write_archive(self, folder):
        """The last snapshot, with all events and the changes since the first one."""
        self._write_snapshot(folder, self.rows, len(self.log) + 1)
        _lines(folder / "_changes" / "log.jsonl", self.log[self.first_position - 1 :])
        _lines(folder / "impression.jsonl", self.impressions)
        _lines(folder / "click.jsonl", self.clicks)
        return folder

    def write_start(self, folder):
        """The first snapshot, from before any event."""
        self._write_snapshot(folder, self.first, self.first_position)
        for name in "_changes/log", "impression", "click":
            _lines(folder / f"{name}.jsonl", [])
        return folder

    def feeds(self, repeats=0.1):
        """Each input, shuffled and with repeats. A log is in order of position only by key."""
        inputs = {"changes": self.log, "impression": self.impressions, "click": self.clicks}
        for name, records in inputs.items():
            records = records + self.dice.sample(records, int(repeats * len(records)))
            yield name, self.dice.sample(records, len(records))

    def write_feed(self, folder):
        for name, records in self.feeds():
            _lines(folder / f"{name}.jsonl", records)
        return folder

    def samples(self):
        """Go through all that happened, in order, and note what was known at each impression."""
        happened = [(c["source"]["ts_ms"], 0, n, "change", c) for n, c in enumerate(self.log)]
        happened += [(each["time"], 1, 0, "sample", each) for each in self.impressions]
        happened += [(each["time"], 2, 0, "shown", each) for each in self.impressions]
        happened += [(each["time"], 2, 0, "click", each) for each in self.clicks]
        answers = {click["impression_id"]: click["time"] for click in self.clicks}
        rows, counts, samples = {"item": {}, "user": {}}, Counter(), []
        for time, _, _, kind, record in sorted(happened, key=lambda each: each[:3]):
            if kind == "change":
                table = record["source"]["table"]
                rows[table][(record["after"] or record["before"])[KEYS[table]]] = record["after"]
                continue
            user, item = record["user_id"], record["item_id"]
            row = rows["item"].get(item) or {"category": None, "price": 0}
            category = row["category"]
            if kind != "sample":
                counts.update([(kind, "item", item), (kind, "user", user)])
                counts["taste", user, category] += kind == "click" and bool(category)
                continue
            segment = (rows["user"].get(user) or {}).get("segment")
            known = {f"category {category}": 1.0, f"{segment} in {category}": 1.0}
            known["price"] = math.log1p(row["price"]) / 5
            for what, id in ("item", item), ("user", user):
                clicks, shown = counts["click", what, id], counts["shown", what, id]
                known[f"{what}'s rate"] = math.log((clicks + 2) / (max(0, shown - clicks) + 2))
            known["taste"] = counts["taste", user, category] / (counts["click", "user", user] + 1)
            known = dict(sorted(known.items()))  # as a JSON cell has them: floats add up by order
            clicked = answers.get(record["id"], math.inf) - time <= 5 * MINUTE
            samples.append(
                {"id": record["id"], "time": time, "clicked": clicked, "features": known}
            )
        return sorted(samples, key=lambda sample: (sample["time"], sample["id"]))

    def _made_up(self, table):
        if table == "user":
            return {"segment": self.dice.choice(SEGMENTS)}
        return {"category": self.dice.choice(CATEGORIES), "price": self.dice.randint(5, 200) / 2}

    def _write_snapshot(self, folder, rows, position):
        for table in KEYS:
            _lines(folder / f"{table}.jsonl", rows[table].values())
        (folder / "_as_of").write_text(f"log.1:{position}\n")


def plain_loop(samples, period_ms=10 * MINUTE, learns=math.inf):
    """Return the model, and what it said of each sample before it learned that one's batch."""
    model, scores = linear_model.LogisticRegression(optim.SGD(0.01)), []
    for _, batch in groupby(samples, lambda sample: sample["time"] // period_ms):
        batch = list(batch)
        scores += [model.predict_proba_one(sample["features"])[True] for sample in batch]
        for sample in batch if len(scores) <= learns else ():
            model.learn_one(sample["features"], sample["clicked"])
    return model, scores


def _lines(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
