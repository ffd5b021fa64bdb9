_target_: cardcp.data.toys.Toy
shape: quadratic
target: 'y'
rows: 10240
test: 0.2
