# A click model that learns the same from the live stream as from a replay. Its sample is made up.
name: ranking

sources:
  impression:
    id: id
    time: time
    fields: {id: str, user_id: int, item_id: int, time: timestamp(ms)}
  click:
    id: impression_id
    time: time
    fields: {impression_id: str, user_id: int, item_id: int, time: timestamp(ms)}
  item:
    key: item_id
    time: updated
    history: forever
    fields: {item_id: int, category: str, price: float, updated: timestamp(ms)}
  user:
    key: user_id
    time: updated
    history: forever
    fields: {user_id: int, segment: str, updated: timestamp(ms)}

tables:
  # A query reads tables, so these two have the rows as they are now.
  items: {row_per: item, fields: {item_id: int, category: str, price: float}}
  users: {row_per: user, fields: {user_id: int, segment: str}}
  liked:
    row_per: click
    fields: {impression_id: str, user_id: int, category: str, time: timestamp}
  sample:
    row_per: impression
    fields: {id: str, time: timestamp, clicked: bool, features: json}

totals:
  item_shown: {from: impression, by: item_id, values: {n: count}}
  item_clicked: {from: click, by: item_id, values: {n: count}}
  user_shown: {from: impression, by: user_id, values: {n: count}}
  user_clicked: {from: click, by: user_id, values: {n: count}}
  taste: {from: liked, by: [user_id, category], values: {n: count}}

chains:
  item:
    now: {use: select, input: item, fields: [item_id, category, price]}
    save: {use: put, input: now, table: items}
  user:
    now: {use: select, input: user, fields: [user_id, segment]}
    save: {use: put, input: now, table: users}
  click:
    item: {use: lookup, input: click, source: item, by: item_id, as_of: time}
    placed: {use: compute, input: [click, item], set: {category: "item['category']"}}
    slim: {use: select, input: placed, fields: [impression_id, user_id, category, time]}
    save: {use: put, input: slim, table: liked}
  # All that a sample knows is as of its impression, so nothing of the future can leak in.
  impression:
    item: {use: lookup, input: impression, source: item, by: item_id, as_of: time}
    user: {use: lookup, input: impression, source: user, by: user_id, as_of: time}
    item_shown: {use: lookup, input: impression, source: item_shown, by: item_id, as_of: time}
    item_clicked: {use: lookup, input: impression, source: item_clicked, by: item_id, as_of: time}
    user_shown: {use: lookup, input: impression, source: user_shown, by: user_id, as_of: time}
    user_clicked: {use: lookup, input: impression, source: user_clicked, by: user_id, as_of: time}
    placed: {use: compute, input: [impression, item], set: {category: "item['category']"}}
    taste: {use: lookup, input: placed, source: taste, by: [user_id, category], as_of: time}
    features:
      use: "steps:features"
      input: [item, user, item_shown, item_clicked, user_shown, user_clicked, taste]
    click: {use: lookup, input: impression, source: click, by: id}
    label: {use: "steps:label", input: [impression, features, click], within_s: 300}
    save: {use: put, input: label, table: sample}

folds:
  # The row `newest` has the weights. Each batch also leaves a row with how well it was predicted.
  model:
    from: sample
    every: 10m
    wait: 5m  # by when each of a batch's impressions has had its time to be clicked
    use: "steps:learn"
    params: {rate: 0.01}
    key: name
    fields: {name: str, time: timestamp, samples: int, loss: float, weights: json, intercept: float}

variables:
  scored: {from: model, time: time, window: 1h, values: {samples: sum(samples), loss: sum(loss)}}
  quality: {values: {log_loss: scored.loss / scored.samples}}

rules:
  worse:
    when: >
      scored.samples >= 20
      and quality.log_loss > mean(quality.log_loss, "1d") + 3 * spread(quality.log_loss, "1d")
    cooldown: 6h
    send: log

receivers:
  log: {url: "store://ranking_alerts"}

queries:
  rank: {use: "steps:rank"}
