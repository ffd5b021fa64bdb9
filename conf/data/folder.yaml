# Your own images: data.path has a subfolder for each class, or parts train, val and test that do.
_target_: cardcp.data.images.folder.Folder
test: null
calibration: null
augment: [move, flip]  # leave out flip where left and right matter, as in writing
classes: null          # read only these; their order is that of a trained head's outputs
