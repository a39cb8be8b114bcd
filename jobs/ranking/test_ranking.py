from pathlib import Path

from tidemill.testing import Sandbox, check_parity

JOB, MINUTE = Path(__file__).parent, 60_000
ITEMS = [
    {"item_id": 1, "category": "lamps", "price": 20.0, "updated": 0},
    {"item_id": 2, "category": "rugs", "price": 20.0, "updated": 0},
]


def shown(id, user_id, item_id, time):
    return {"id": id, "user_id": user_id, "item_id": item_id, "time": time}


def clicked(impression, after):
    click = impression | {"impression_id": impression["id"], "time": impression["time"] + after}
    del click["id"]
    return click


def test_a_click_counts_only_within_five_minutes():
    first, second = shown("a", 5, 1, MINUTE), shown("b", 6, 1, MINUTE)
    clicks = [clicked(first, 5 * MINUTE), clicked(second, 5 * MINUTE + 1)]
    with Sandbox(JOB, item=ITEMS, impression=[first, second], click=clicks) as site:
        assert [row["clicked"] for row in site.rows("sample")] == [True, False]


def test_nothing_from_the_future_leaks_into_a_sample():
    impression = shown("a", 5, 1, MINUTE)
    with Sandbox(JOB, item=ITEMS, impression=[impression]) as site:
        known = site.get("sample", "a")["features"]
        site.emit("click", clicked(impression, 0))
        site.emit("impression", same := shown("b", 5, 1, MINUTE), shown("c", 5, 1, MINUTE + 1))
        site.emit("click", clicked(same, 1))
        site.upsert("item", ITEMS[0] | {"category": "rugs", "price": 9.0, "updated": MINUTE + 1})
        site.upsert("user", {"user_id": 5, "segment": "new", "updated": MINUTE + 1})
        assert site.get("sample", "a")["features"] == known

        site.emit("impression", shown("early", 6, 1, MINUTE - 1))
        assert site.get("sample", "a")["features"]["item's rate"] < known["item's rate"]


def test_a_batch_is_learned_once_its_clicks_have_had_their_time():
    with Sandbox(JOB, item=ITEMS, impression=[shown("a", 5, 1, MINUTE)]) as site:
        site.advance(15 * MINUTE - 1)
        assert site.rows("model") == []
        site.advance(15 * MINUTE)
        assert site.get("model", "newest")["intercept"] < 0


def test_a_click_changes_that_users_ranking_at_once():
    # Each of these users keeps to one category, and so the model learns that taste matters.
    history = [shown(f"{u}-{n}", u, 1 + n % 2, n * MINUTE) for u in (0, 1) for n in range(60)]
    clicks = [clicked(each, 1) for each in history if each["item_id"] == 1 + each["user_id"]]
    with Sandbox(JOB, item=ITEMS, impression=history, click=clicks) as site:
        site.advance()
        best, other = (each["item_id"] for each in site.query("rank", user=9, item=[1, 2]))
        site.emit("click", clicked(shown("z", 9, other, 100 * MINUTE), 1))
        assert [each["item_id"] for each in site.query("rank", user=9, item=[1, 2])] == [
            other,
            best,
        ]


def test_parity():
    check_parity(JOB, JOB / "sample" / "archive", histories=3)
