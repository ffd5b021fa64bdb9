# The M4 competition's 359 weekly series, tested on its own last 13 values.
defaults:
  - series
  - _self_

_target_: cardcp.data.series.published.PublishedSeries
file: series/m4_weekly.csv.gz
made_from: Weekly-train.csv and Weekly-test.csv of github.com/Mcompetitions/M4-methods
id: unique_id
horizon: 13
test: 13
