# Requests by address, in five-minute windows, with alerts on errors and on a sudden drop.
name: traffic

sources:
  request:
    id: id
    time: time
    arrived: arrived
    lateness: 1m
    keep: 30d
    fields: {id: str, time: int, arrived: int, ip: str, user: str, status: int}

variables:
  per_ip:
    from: request
    by: ip
    window: 5m
    every: 1m
    values: {hits: count, users: distinct(user), errors: count(status >= 500)}
  trend:
    values:
      error_ratio: per_ip.errors / per_ip.hits
      change: per_ip.hits - per_ip.previous.hits

rules:
  failing:
    when: trend.error_ratio > threshold and per_ip.hits >= 10
    threshold: 0.2
    hits: 3
    within: 10m
    cooldown: 30m
    send: oncall
  dropped:
    when: per_ip.previous.hits >= 20 and per_ip.hits < per_ip.previous.hits / 4
    cooldown: 30m
    send: oncall

receivers:
  oncall: {url: "${ONCALL_URL:-store://traffic_alerts}"}
