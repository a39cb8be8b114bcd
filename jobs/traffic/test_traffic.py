from pathlib import Path

from tidemill.testing import Sandbox, check_parity

JOB, MINUTE = Path(__file__).parent, 60_000


def request(id, time, status=200, delay=0):
    return {"id": id, "time": time, "arrived": time + delay, "ip": "a", "status": status}


def test_a_window_closes_when_its_lateness_has_passed():
    with Sandbox(JOB, request=[request("1", 0), request("1", 0, delay=5)]) as traffic:
        traffic.advance(2 * MINUTE - 1)
        assert traffic.rows("per_ip") == []
        traffic.advance(2 * MINUTE)
        row = {"ip": "a", "end_ms": MINUTE, "hits": 1, "users": 0, "errors": 0}
        assert traffic.rows("per_ip") == [row]


def test_a_late_request_is_set_aside():
    with Sandbox(JOB, request=[request("1", 0, delay=MINUTE + 1)]) as traffic:
        traffic.advance()
        assert traffic.rows("per_ip") == []
        assert [row["id"] for row in traffic.rows("request_late")] == ["1"]


def test_three_bad_windows_raise_one_alert():
    with Sandbox(JOB, request=[request(str(n), n, 503) for n in range(10)]) as traffic:
        traffic.advance()
        assert [row["end_ms"] for row in traffic.rows("failing")] == [3 * MINUTE]


def test_parity():
    check_parity(JOB, JOB / "sample" / "archive", histories=5)
