# The prices of 16 products, 20 days ahead. To split by time: data.time=row.
_target_: cardcp.data.multi_target.MultiTarget
target: [y0, y1, y2, y3, y4, y5, y6, y7, y8, y9, y10, y11, y12, y13, y14, y15]
ignore: [row]
normal_scores: true  # as in the paper; false keeps the columns' own units
time: null
rows: 8966
file: multi_target/scm20d.npz
url: ""  # Mulan has it only in another format
sha256: null
