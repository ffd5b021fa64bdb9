# Seven channels of a transformer (Zhou et al. 2021), standardised and split 7:1:2.
defaults:
  - series
  - _self_

_target_: cardcp.data.series.published.PublishedSeries
file: series/ETTh2.csv.gz
made_from: ETTh2.csv of github.com/zhouhaoyi/ETDataset
standardise: true
time: date
target: [HUFL, HULL, MUFL, MULL, LUFL, LULL, OT]
context: 168
horizon: 192
calibration: 0.1
test: 0.2
stride: 25
