# BlogFeedback: a post's comments in the next day (column x280).
_target_: cardcp.data.published.Published
columns: 281
target: x280
task: regression
rows: 52397
file: blog_feedback/blogfeedback.zip
members: [blogData_train.csv]
url: https://archive.ics.uci.edu/static/public/304/blogfeedback.zip
sha256: [f3cc953ea9913361be6d3bae2c393eef73eab57b1cb8e5bf8a22f1e5eb5dd05f]
