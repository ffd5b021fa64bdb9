# Seoul's highest and lowest temperature on the next day.
_target_: cardcp.data.multi_target.MultiTarget
target: [y0, y1]
ignore: [row]
normal_scores: true  # as in the paper; false keeps the columns' own units
rows: 7752
file: multi_target/bias.npz
url: https://raw.githubusercontent.com/ElSacho/MVCS/f27ae016075f5452f5a6eb074bd35e1180fbed51/data/processed_data/Bias_correction_ucl.npz
sha256: b28847571d99a9365f390bfb22f1c83831f27186039ff9116ede673d45c1e7a1
