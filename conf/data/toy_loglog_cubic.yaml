_target_: cardcp.data.toys.Toy
shape: loglog_cubic
target: 'y'
rows: 10240
test: 0.2
