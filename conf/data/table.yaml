# Your own table: set data.path and data.target. A null is guessed; docs/files.md has the rules.
_target_: cardcp.data.user_table.UserTable
target: null
image: null  # a column of image files, which is then the only input
numeric: []
categorical: []
dates: []
ignore: []
group: null  # a column whose rows stay together in the split
time: null   # a column by which the earliest rows train and the latest test
weight: null # a column of how much each row counts in training
separator: null
decimal: null
encoding: null
header: null
sheet: null
dayfirst: null
missing: null
