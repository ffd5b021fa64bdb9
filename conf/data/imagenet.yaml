# ILSVRC 2012, which you supply: train/ and val/, with a subfolder for each WordNet id.
# A flat val/ needs the devkit or Kaggle's LOC_val_solution.csv beside it.
_target_: cardcp.data.images.folder.Folder
name: imagenet
test: null
calibration: null
augment: [move, flip]
classes: null
