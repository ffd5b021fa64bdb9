# Where a New York taxi drops its passenger.
_target_: cardcp.data.multi_target.MultiTarget
target: [y0, y1]
ignore: [row]
normal_scores: true  # as in the paper; false keeps the columns' own units
rows: 61286
file: multi_target/taxi.npz
url: https://raw.githubusercontent.com/ElSacho/MVCS/f27ae016075f5452f5a6eb074bd35e1180fbed51/data/processed_data/taxi.npz
sha256: 66dc4b508b17be0150c6e67bbbb0f3aab1e3b174d0ed7beea8f0f3b3048de2c5
