_target_: cardcp.data.toys.Toy
shape: full_circle
target: 'y'
rows: 10240
test: 0.2
