# 70,000 grey images of clothes, 28 × 28.
_target_: cardcp.data.images.archives.FashionMNIST
test: null
calibration: null
augment: null  # [move, flip], but none for model=card_paper
classes: [T-shirt/top, Trouser, Pullover, Dress, Coat, Sandal, Shirt, Sneaker, Bag, Ankle boot]
url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com
sha256:
  - 3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84
  - a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845
  - 346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073
  - 67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5
