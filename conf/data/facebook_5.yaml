# Facebook comment volume, variant 5: a post's comments in the next hours (column x53).
_target_: cardcp.data.published.Published
columns: 54
target: x53
task: regression
rows: 199030
file: facebook_comments/facebook_comments.zip
members: [Dataset/Training/Features_Variant_5.csv]
url: https://archive.ics.uci.edu/static/public/363/facebook+comment+volume+dataset.zip
sha256: null  # none is known
