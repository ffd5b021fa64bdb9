# Any of timm's models. The default for photographs.
_target_: cardcp.networks.images.published.Timm
name: resnet18.a1_in1k
weights: pretrained  # or none, or a file
