_target_: cardcp.data.toys.Toy
shape: inverse_sinusoidal
target: 'y'
rows: 10240
test: 0.2
