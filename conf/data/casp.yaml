# Two properties of a predicted protein structure.
_target_: cardcp.data.multi_target.MultiTarget
target: [y0, y1]
ignore: [row]
normal_scores: true  # as in the paper; false keeps the columns' own units
rows: 45730
file: multi_target/casp.npz
url: https://raw.githubusercontent.com/ElSacho/MVCS/f27ae016075f5452f5a6eb074bd35e1180fbed51/data/processed_data/CASP.npz
sha256: 7d4d33f8746cbc7780a42ec041615acb887d17de73623797e41395ab6a4e8ff7
