# 60,000 colour images in 10 classes, 32 × 32.
_target_: cardcp.data.images.archives.Cifar
test: null
calibration: null
augment: [move, flip]
file: cifar-10-binary.tar.gz
folder: cifar-10-batches-bin
members: [batches.meta.txt, data_batch_1.bin, data_batch_2.bin, data_batch_3.bin, data_batch_4.bin, data_batch_5.bin, test_batch.bin]
label_bytes: 1
url: https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz
sha256: c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd
