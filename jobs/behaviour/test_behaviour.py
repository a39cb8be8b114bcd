from pathlib import Path

from tidemill.testing import Sandbox, check_parity

JOB, DAY = Path(__file__).parent, 86_400_000
ITEMS = [
    {"item_id": 1, "title": "Lamp", "category": "lamps"},
    {"item_id": 2, "title": "Rug", "category": "rugs"},
]


def click(user_id, item_id, time):
    return {"id": f"{user_id}-{time}", "user_id": user_id, "item_id": item_id, "time": time}


def test_a_profile_follows_clicks_and_items():
    with Sandbox(JOB, item=ITEMS, click=[click(5, 2, 3), click(5, 1, 2), click(5, 2, 1)]) as site:
        assert site.get("profile", 5)["preference"] == {"rugs": 0.5556, "lamps": 0.4444}
        site.upsert("item", ITEMS[1] | {"title": "Wool rug"})
        assert site.get("profile", 5)["titles"] == ["Wool rug", "Lamp"]


def test_a_user_is_new_on_their_first_day_whenever_that_is_heard_of():
    with Sandbox(JOB, click=[click(5, 1, DAY), click(6, 1, DAY)]) as site:
        assert [row["users"] for row in site.rows("new_users")] == [2]
        site.emit("click", click(5, 1, 0))
        assert [row["users"] for row in site.rows("new_users")] == [1, 1]
        assert [row["users"] for row in site.rows("active_users")] == [1, 2]


def test_parity():
    check_parity(JOB, JOB / "sample" / "archive", histories=5)
