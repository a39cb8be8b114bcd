import math
from datetime import timedelta

from river import linear_model, optim

from tidemill import QueryTables, Record

Features = dict[str, float]


def features(item: Record | None, user: Record | None, *totals: Record | None) -> Features:
    """Training and ranking both call this, so the two cannot drift apart."""
    shown, clicked, seen, taken, taste = (total["n"] if total else 0 for total in totals)
    category, segment = item and item["category"], user and user["segment"]
    return {
        f"category {category}": 1.0,
        f"{segment} in {category}": 1.0,
        "price": math.log1p(max(0, (item and item["price"]) or 0)) / 5,
        "item's rate": _log_odds(clicked, shown),
        "user's rate": _log_odds(taken, seen),
        "taste": taste / (taken + 1),
    }


def label(impression: Record, features: Features, click: Record | None, *, within_s: int) -> Record:
    id, time = impression["id"], impression["time"]
    clicked = click is not None and time <= click["time"] <= time + timedelta(seconds=within_s)
    return {"id": id, "time": time, "clicked": clicked, "features": features}


def learn(
    state: Record | None, samples: list[Record], *, rate: float
) -> tuple[Record, list[Record]]:
    """Score a batch with the model so far, and only then learn from it."""
    model = _model(state, rate)
    chances = (model.predict_proba_one(each["features"])[each["clicked"]] for each in samples)
    loss = -math.fsum(math.log(max(chance, 1e-15)) for chance in chances)
    for each in samples:
        model.learn_one(each["features"], each["clicked"])
    state, first = {"weights": model.weights, "intercept": model.intercept}, samples[0]["time"]
    scored = {"name": first.isoformat(), "time": first, "samples": len(samples), "loss": loss}
    return state, [{"name": "newest", **state}, scored]


def rank(tables: QueryTables, user: int, item: list[int]) -> list[Record]:
    """Order some items by how likely this user is to click them now."""
    model, items = _model(tables.get("model", "newest")), tables.get_many("items", item)
    shown, clicked = (tables.get_many(name, item) for name in ("item_shown", "item_clicked"))
    known, seen, taken = (
        tables.get(name, user) for name in ("users", "user_shown", "user_clicked")
    )
    kinds = sorted({each["category"] for each in items if each and each["category"]})
    tastes = dict(zip(kinds, tables.get_many("taste", [(user, k) for k in kinds]), strict=True))
    scored = []
    for id, row, *counts in zip(item, items, shown, clicked, strict=True):
        given = features(row, known, *counts, seen, taken, tastes.get(row and row["category"]))
        scored.append({"item_id": id, "score": model.predict_proba_one(given)[True]})
    return sorted(scored, key=lambda each: -each["score"])


def _model(state: Record | None, rate: float = 0) -> linear_model.LogisticRegression:
    """Plain SGD has no state but the weights, so these are the whole model."""
    intercept = state["intercept"] if state else 0.0
    model = linear_model.LogisticRegression(
        optim.SGD(rate), intercept_lr=rate, intercept_init=intercept
    )
    model._weights.update(state["weights"] if state else {})  # River has no public way to set them
    return model


def _log_odds(clicks: int, impressions: int) -> float:
    return math.log((clicks + 2) / (max(impressions - clicks, 0) + 2))
