# Overnight trips in 304 quarterly series, tested on their last eight quarters.
defaults:
  - series
  - _self_

_target_: cardcp.data.series.published.PublishedSeries
file: series/australia_tourism.csv.gz
made_from: tourism of the R package tsibble
id: [Region, State, Purpose]
time: date_time
target: Trips
horizon: 8
test: 8
