# A song's year of release (column x0), from its timbre.
_target_: cardcp.data.published.Published
columns: 91
target: x0
task: regression
rows: 515345
splits: 1
shuffle: false    # UCI's own split
test: 0.1001853   # the last 51,630 rows
file: year/yearpredictionmsd.zip
members: [YearPredictionMSD.txt]
url: https://archive.ics.uci.edu/static/public/203/yearpredictionmsd.zip
sha256: 06f801af323bb7798e800583acce4ea1ed2697ac12c23f4424aea0a7a3d09e11
