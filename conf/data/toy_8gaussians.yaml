_target_: cardcp.data.toys.Toy
shape: 8gaussians
target: 'y'
rows: 10240
test: 0.2
