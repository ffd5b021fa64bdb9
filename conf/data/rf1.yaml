# The flow of rivers at eight sites, two days ahead. To split by time: data.time=row.
_target_: cardcp.data.multi_target.MultiTarget
target: [y0, y1, y2, y3, y4, y5, y6, y7]
ignore: [row]
normal_scores: true  # as in the paper; false keeps the columns' own units
time: null
rows: 9005
file: multi_target/rf1.npz
url: ""  # Mulan has it only in another format
sha256: null
