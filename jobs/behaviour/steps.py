from collections import defaultdict

from tidemill import Record


def prefer(user: Record, items: list[Record | None], *, decay: float) -> Record:
    """Score each category from 0 to 1. A click counts for less with each newer one."""
    scores: dict[str, float] = defaultdict(float)
    for age, item in enumerate(items):
        if item and item["category"]:
            scores[item["category"]] += decay**age
    total = sum(scores.values())
    return {
        "user_id": user["user_id"],
        "titles": [item["title"] for item in items if item],
        "preference": {category: round(score / total, 4) for category, score in scores.items()},
    }
