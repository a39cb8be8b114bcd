"""Known faults, each as the edits that take its fix out. The simulator should then find it."""

from importlib.machinery import SourceFileLoader

FAULTS = {
    "future-event": [
        ("model/times.py", "return time_ms > now_ms() + AHEAD_MS", "return False"),
        ("core/feed.py", "if time <= now + AHEAD_MS:", "if now := time:"),
        ("runtime/stream/reader.py", "min(at, now_ms())", "at"),
        ("core/events/expiry.py", "limit = min(limit, now_ms())", ""),
    ],
    "archive-after-stream": [("runtime/loading.py", "or is_first", "")],
    "pruned-member": [("core/trees.py", "        if gone:", "        if False:")],
    "late-member": [("core/lease.py", "if self._has_lapsed():", "if False:")],
    "half-made-total": [("state/releases.py", "if s.group and not has_members(", "if False and (")],
    "late-guard": [
        (
            "runtime/loading.py",
            "(archived, counts, manifest,",
            "(archived, counts, {},",
        ),
        (
            "runtime/loading.py",
            "holds = self._state.ours.holds",
            "guards.check_counts(job.events, counts, self._taken[''].manifest, True); "
            "holds = self._state.ours.holds",
        ),
    ],
    "early-takeover": [
        (
            "runtime/loading.py",
            "counts = self._load(stamps)",
            "from tidemill.runtime.revisions import take_over; counts = self._load(stamps); "
            "dump.is_in_effect or take_over(self._state, dump.driver.tuning, "
            "lambda r: replace(releases.following(r, self._state.ours), turn=r.turn))",
        )
    ],
    "missed-generation": [
        ("state/state.py", "if self._era not in (None, release.era):", "if False:"),
        ("core/writer.py", "if current.generation != generation:", "if False:"),
        ("runtime/stream/reader.py", "return is_renewed or ", "return "),
    ],
    "position-ahead": [("runtime/guards.py", "    if ahead_of:", "    if False:")],
    "shared-table": [("state/owners.py", "!= job.name:", "is None:")],
    "ticket-as-time": [
        (
            "runtime/dump.py",
            "self._note.run, self._note.quiet_until",
            "self._note.run, self._note.run",
        )
    ],
    "zero-in-format": [("model/expression.py", " and not {is_text})", ")")],
    "rollback-returns": [("runtime/dump.py", "if not again:", "if False:")],
    "second-server": [("core/restarts.py", "if server not in high.servers:", "if False:")],
    "index-leak": [("state/mirror.py", "if has_moved:", "if False:")],
    "overtaken-sender": [
        ("core/delivery.py", "if doubted:", "if False:"),
        ("core/delivery.py", "self.outbox.add(changed)", "pass"),
    ],
    "receiver-left-out": [("state/fills.py", "others = release.fills.keys()", "others = set()")],
    "narrow-change": [("runtime/loading.py", "behind.add(upstream.name)", "pass")],
    "past-not-corrected": [("core/folds.py", "if fold.total:", "if False:")],
    "row-not-withdrawn": [("core/folds.py", "gone |= dict.fromkeys(withdrawn, key)", "pass")],
    "late-version": [("core/pending.py", "causes, times)", "{}, times)")],
    "stopped-is-healthy": [("operations/status.py", 'worker.state == "stopped" and', "False and")],
}


def bring_back(name):
    """Call it before Tidemill is imported. No file is changed."""
    get_code = SourceFileLoader.get_code

    def edited(loader, module):
        edits = [edit for edit in FAULTS[name] if loader.path.endswith(f"tidemill/{edit[0]}")]
        if not edits:
            return get_code(loader, module)
        text = loader.get_source(module)
        for _, old, new in edits:
            assert old in text, f"{loader.path} no longer has {old!r}"
            text = text.replace(old, new)
        return compile(text, loader.path, "exec")

    SourceFileLoader.get_code = edited
