# The M4 competition's 414 hourly series, tested on its own last 48 values.
defaults:
  - series
  - _self_

_target_: cardcp.data.series.published.PublishedSeries
file: series/m4_hourly.csv.gz
made_from: Hourly-train.csv and Hourly-test.csv of github.com/Mcompetitions/M4-methods
id: unique_id
horizon: 48
test: 48
