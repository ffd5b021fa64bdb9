# The price and the longitude of a house in King County.
_target_: cardcp.data.multi_target.MultiTarget
target: [y0, y1]
ignore: [row]
normal_scores: true  # as in the paper; false keeps the columns' own units
rows: 21613
file: multi_target/house.npz
url: https://raw.githubusercontent.com/ElSacho/MVCS/f27ae016075f5452f5a6eb074bd35e1180fbed51/data/processed_data/house.npz
sha256: f17d9feda316174f09b8300236d86799176a7b1c3354665f735d7bc34827ea03
