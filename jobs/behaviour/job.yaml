# Each user's newest clicks and preferences, and the daily active and new users.
name: behaviour

sources:
  click:
    id: id
    time: time
    keep: 30d
    fields: {id: str, user_id: int, item_id: int, time: timestamp(ms)}
  item:
    key: item_id
    fields: {item_id: int, title: str, category: str}

tables:
  recent:
    row_per: click
    key: user_id
    time: time
    newest: 10
    sub_key: item_id
    fields: {user_id: int, item_id: int, time: timestamp}
  profile:
    row_per: recent
    fields: {user_id: int, titles: json, preference: json}

totals:
  # A day's row outlives its clicks, so the layers above it do too.
  user_day: {from: click, by: user_id, every: 1d, values: {clicks: count}}
  active_users: {from: user_day, every: 1d, values: {users: count, clicks: sum(clicks)}}
  visitor: {from: user_day, by: user_id, values: {first_day: least(start)}}
  new_users: {from: visitor, time: first_day, every: 1d, values: {users: count}}

chains:
  click:
    seen: {use: select, input: click, fields: [user_id, item_id, time]}
    save: {use: put, input: seen, table: recent}
  recent:
    clicks: {use: get, input: recent, source: recent, by: user_id}
    items: {use: lookup, input: clicks, source: item, by: item_id}
    scored: {use: "steps:prefer", input: [recent, items], decay: 0.8}
    save: {use: put, input: scored, table: profile}
