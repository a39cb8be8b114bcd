"""Messages as Debezium, Canal and Maxwell spell them, for a source `t`."""


def change(op, pos, after=None, before=None, **source):
    source = {"table": "t", "file": "log.000001", "pos": pos} | source
    return {"op": op, "before": before, "after": after, "source": source}


def canal(kind, second, *rows, old=None):
    message = {"database": "d", "table": "t", "type": kind, "es": second * 1000, "isDdl": False}
    return message | {"data": list(rows) or None, "old": old}


def maxwell(kind, row, **more):
    return {"database": "d", "table": "t", "type": kind, "ts": 5, "data": row} | more


def with_schema(value, name, **parameters):
    column = {"field": "v", "name": name, "parameters": parameters}
    schema = {"fields": [{"field": "after", "fields": [{"field": "id"}, column]}]}
    return {"schema": schema, "payload": change("c", 1, {"id": 1, "v": value})}


def bare(value):
    return change("c", 1, {"id": 1, "v": value})
