# Your own series, in a long table: set data.path and data.horizon. See docs/forecasting.md.
_target_: cardcp.data.series.module.Series
horizon: null
id: null           # the column or columns that name a row's series; null for one series
time: ds
target: y          # or several columns, which are forecast jointly
known: []          # covariates whose future is given
context: null      # the steps of the past that a forecast reads
season: null       # the steps in a cycle
test: null         # the last steps, which test: their number, or their share of the usual length
calibration: null  # likewise the steps before those
stride: null       # the steps between test origins: a horizon
separator: null
decimal: null
encoding: null
header: null
sheet: null
dayfirst: null
missing: null
