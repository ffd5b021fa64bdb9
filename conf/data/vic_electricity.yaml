# Victoria's half-hourly demand, tested on each day of 2014 with its true temperatures.
defaults:
  - series
  - _self_

_target_: cardcp.data.series.published.PublishedSeries
file: series/vic_electricity.csv.gz
made_from: vic_elec of the R package tsibbledata
time: Time
target: Demand
known: [Temperature, Holiday]
horizon: 48
test: 17520
