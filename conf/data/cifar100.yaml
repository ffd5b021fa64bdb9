# 60,000 colour images in 100 classes, 32 × 32.
_target_: cardcp.data.images.archives.Cifar
test: null
calibration: null
augment: [move, flip]
file: cifar-100-binary.tar.gz
folder: cifar-100-binary
members: [fine_label_names.txt, train.bin, test.bin]
label_bytes: 2
url: https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz
sha256: 58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec
